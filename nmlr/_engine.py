"""Acts on every rule's decisions, for checks inside `update` and for `tx.check` alike.

An idle step meets one branch, since a GPU waits for the host at each. It copies nothing because
each `when` hands its operand through untouched, and because each one that writes a buffer depends
on those that read it: verify a revert, judge, save, restore, then the inner update. XLA copies
whatever it cannot order.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nmlr import _devices, _inner, _inputs, _judge, _locate, _pairing, _snapshot, _steps, _trees
from nmlr._assessor import Assessor, Outcome
from nmlr._average import with_sample
from nmlr._devices import shortcut, when
from nmlr._options import Options
from nmlr._pacing import Average, Pacing
from nmlr._probes import momentum_flags, warmup_end
from nmlr._rule import REVERT, Rule
from nmlr._state import REVERT_FAILED, ControllerState, Model, flagged
from nmlr._tempering import tempered


class Engine:
    def __init__(
        self,
        inner: optax.GradientTransformation | None,
        rule: Rule,
        options: Options,
        pacing: Pacing | None,
    ) -> None:
        _inputs.check_parts(inner, rule, pacing)
        self.last_link = inner is None
        self.inner = optax.with_extra_args_support(optax.identity() if inner is None else inner)
        self.rule, self.options, self.pacing = rule, options, pacing
        self.rule_template = jax.eval_shape(rule.init, jax.ShapeDtypeStruct((), jnp.float32))
        self.assess = Assessor(self.inner, rule, options, pacing)

    def init(self, params: optax.Params) -> ControllerState:
        _inputs.check_params(params)
        options, pacing = self.options, self.pacing
        model = (params, options.model_state)
        inner_state = self.inner.init(params)
        ledger = _judge.open_ledger(pacing.first_scale if pacing else 1.0)
        if pacing and pacing.heeds_momentum:
            ledger = ledger._replace(flags=momentum_flags(self.inner, params))
        detect_warmup = options.warmup is None
        return ControllerState(
            num_updates=jnp.int32(0),
            ledger=ledger.packed(),
            rule_state=_trees.copy(self.rule.init(ledger.best_heldout)),
            inner_state=inner_state,
            live_model_state=_trees.copy(options.model_state),
            snapshot=_snapshot.stored(options, _snapshot.contents(options, model, inner_state)),
            warmup_end=warmup_end(self.inner, inner_state, params) if detect_warmup else None,
            average=Average(jnp.int32(0), _trees.copy(model))
            if pacing and pacing.sampling
            else None,
            envelope=jnp.ones_like(ledger.rate_scale) if pacing and pacing.envelope else None,
        )

    def update(
        self,
        updates: optax.Updates,
        state: ControllerState,
        params: optax.Params | None = None,
        *,
        heldout_fn: Callable[..., Any] | None = None,
        heldout_data: Any = None,
        model_state: Any = None,
        descent: Any = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, ControllerState]:
        """Scales the inner optimizer's updates, after a check if one is due.

        Args:
          updates: The gradients, or the previous link's updates.
          state: From `init` or the last call.
          params: The current params; required.
          heldout_fn: Replaces the one given at construction.
          heldout_data: Passed to `heldout_fn` as its last argument.
          model_state: The model state after this step's forward pass.
          descent: For the Armijo test in a last link: the inner rate times `|g|^2`.
          **extra_args: Passed to the inner optimizer.
        """
        _inputs.check_state(state, params, self.rule_template, self.options)
        _inputs.check_model_state(state, model_state)
        evaluate = _inputs.evaluator(self.options, self.pacing, state, heldout_fn, heldout_data)
        model_state = _trees.cast_like(state.live_model_state, model_state)
        state = state._replace(num_updates=optax.safe_increment(state.num_updates))

        def inner_update(inner_state: optax.OptState) -> tuple[optax.Updates, optax.OptState]:
            return self.inner.update(updates, inner_state, params, **extra_args)

        def find_descent(inner_state: optax.OptState) -> Any:
            if descent is None and "descent" in self.rule.extras and not self.last_link:
                return _steps.descent(updates, inner_update(inner_state)[0])
            return descent

        push = None
        if evaluate is not None:
            state, push = self._attend(state, params, evaluate, find_descent)
        step, inner_state = inner_update(state.inner_state)
        ledger = state.ledger.unpacked()
        scale, reverting = ledger.rate_scale, ledger.revert_steps_left > 0
        if self.pacing and self.pacing.envelope:
            envelope = self.pacing.envelope(state.num_updates, ledger, state.rule_state)
            envelope = envelope.astype(scale.dtype)
            state, scale = state._replace(envelope=envelope), scale * envelope
        scaled = _steps.scaled(step, params, scale)
        if self.pacing and self.pacing.tempering:
            scaled = tempered(self.pacing.tempering, state, scaled, params, updates)
        if evaluate is not None:
            model = params, model_state
            scaled, model_state = self._onward_or_back(scaled, model, state, push, reverting)
        altered = reverting | (scale != 1) | (push is not None)
        inner_state = _inner.without_cached_gradient(inner_state, altered)
        state = state._replace(inner_state=inner_state, live_model_state=model_state)
        return _steps.guarded(scaled, params, reverting), state

    def check[S](
        self, params: optax.Params, state: S, value: Any, *, descent: Any = None
    ) -> tuple[optax.Params, S]:
        """Judges `value`, the held-out result of `params`, and reverts at once if need be.

        Args:
          params: The params that were evaluated.
          state: The optimizer state, or anything that holds it.
          value: A scalar. The first is the baseline.
          descent: For the Armijo test: the inner rate times `|g|^2`.

        Returns:
          The params and the state to go on with.
        """
        _inputs.check_placement(state)
        boxed = _locate.locate(state)
        _inputs.check_state(boxed, params, self.rule_template, self.options)
        own = self._retyped(_locate.unboxed(boxed, self.rule_template), params)
        model = (params, own.live_model_state)

        if self.options.axis_name is None:
            value = _devices.mean_over_hosts(value)
        value = _inputs.heldout_value("`value`", value, own, self.options)
        outcome = self.assess(own, params, model, value, descent)
        # This also ends an in-step revert that was under way.
        ledger = outcome.ledger.unpacked()
        revert = ledger.revert_steps_left > 0
        ledger = ledger._replace(revert_steps_left=jnp.zeros_like(ledger.revert_steps_left))
        own = self._act(own, model, outcome._replace(ledger=ledger.packed()), revert)
        best = own.snapshot.best_model
        params, model_state = when(revert, lambda: _snapshot.restored(model, best), model)
        own = own._replace(live_model_state=model_state)
        return params, _trees.replace(state, ControllerState, lambda _: _trees.like(boxed, own))

    def _onward_or_back(
        self,
        updates: optax.Updates,
        model: Model,
        state: ControllerState,
        push: jax.Array | None,
        reverting: jax.Array,
    ) -> tuple[optax.Updates, Any]:
        """The updates and the model state: pushed on, or in a revert leading to the best."""
        params, model_state = model
        if push is not None:  # In a revert the average is the best model, so one anchor serves.
            mean, kept = state.average.mean_model
            kept = _trees.select(reverting, _snapshot.restored(model_state, kept), model_state)
            return _steps.redirected(updates, params, mean, push, reverting), kept

        def back() -> tuple[optax.Updates, Any]:
            best, kept = _snapshot.restored(model, state.snapshot.best_model)
            return _steps.redirected(updates, params, best, push=0, reverting=True), kept

        if self.options.offload:
            return when(reverting, back, (updates, model_state))
        # A `where` fuses with the inner update; a branch here would break that.
        return _trees.select(reverting, back(), (updates, model_state))

    def _attend(
        self,
        state: ControllerState,
        params: optax.Params,
        evaluate: Callable[..., Any],
        find_descent: Callable[[optax.OptState], Any],
    ) -> tuple[ControllerState, jax.Array | None]:
        """Samples, checks and reverts as due. Also returns the push, if there is an average."""
        assert self.pacing is not None
        state = self._retyped(state, params)
        ledger, sampling = state.ledger.unpacked(), self.pacing.sampling
        due = (ledger.num_checks == 0) | self.pacing.due(state.num_updates, state.rule_state)
        reverting = ledger.revert_steps_left > 0

        def checked(state: ControllerState) -> ControllerState:
            check = functools.partial(self._check, state, params, due, evaluate, find_descent)
            return shortcut(due | reverting, check, state)

        if sampling is None:
            return checked(state), None
        joins = due | (sampling.due(state.num_updates) & ~reverting)
        no_push = jnp.zeros_like(ledger.rate_scale)

        def sample() -> tuple[Average, jax.Array]:
            # Worked out in the branch, or XLA would repeat the sums in each leaf's update.
            weight, push = sampling.weights(state.num_updates, ledger, state.rule_state)
            average = with_sample(state.average, (params, state.live_model_state), weight)
            return average, push.astype(no_push.dtype)

        def sampled_and_checked() -> tuple[ControllerState, jax.Array]:
            average, push = when(joins, sample, (state.average, no_push))
            return checked(state._replace(average=average)), push

        return shortcut(joins | reverting, sampled_and_checked, (state, no_push))

    def _check(
        self,
        state: ControllerState,
        params: optax.Params,
        due: jax.Array,
        evaluate: Callable[..., Any],
        find_descent: Callable[[optax.OptState], Any],
    ) -> ControllerState:
        """Makes a check if one is `due`, and takes a revert one step on; else changes nothing."""
        ledger = state.ledger.unpacked()
        reverting = ledger.revert_steps_left > 0
        verify = functools.partial(self._with_landing, ledger.flags, params, state)
        flags = when(ledger.revert_steps_left == 1, verify, ledger.flags)
        state = state._replace(ledger=ledger._replace(flags=flags).packed())
        model = state.average.mean_model if state.average else (params, state.live_model_state)
        if not _devices.is_known(due):
            # Traced twice, a function that draws its data in Python would get two sets of them.
            evaluate = jax.jit(evaluate)

        def judged() -> Outcome:
            value = evaluate(model)
            rebased = _pairing.rebased(state, model, value, evaluate, self.pacing, self.options)
            return self.assess(rebased, params, model, value, find_descent(state.inner_state))

        idle = Outcome(state.ledger, state.rule_state, due & False, due & False)
        outcome = when(due, judged, idle)
        after = outcome.ledger.unpacked()
        anew = due & (after.last_decision == REVERT)
        left = jnp.where(reverting & ~anew, ledger.revert_steps_left - 1, after.revert_steps_left)
        after = after._replace(revert_steps_left=left)
        # Undoes what the gradients of the rejected and half-restored params did to the inner state.
        landed = reverting & (left == 0)
        return self._act(state, model, outcome._replace(ledger=after.packed()), landed)

    def _retyped(self, state: ControllerState, params: optax.Params) -> ControllerState:
        model = (params, state.live_model_state)
        snapshot = _snapshot.retyped(self.options, state.snapshot, model, state.inner_state)
        return state._replace(snapshot=snapshot)

    def _with_landing(
        self, flags: jax.Array, params: optax.Params, state: ControllerState
    ) -> jax.Array:
        """`flags`, with whether the revert that has just ended missed the best params."""
        best = _snapshot.fetch(state.snapshot.best_model[0])
        missed = _trees.any_leaf(jnp.not_equal, params, best)
        return flagged(flags, REVERT_FAILED, _devices.anywhere(missed, self.options.axis_name))

    def _act(
        self, state: ControllerState, model: Model, outcome: Outcome, landed: jax.Array
    ) -> ControllerState:
        options, live = self.options, state.inner_state
        new = _snapshot.contents(options, model, live)
        snapshot = _snapshot.saved(
            options, state.snapshot, new, outcome.save_model, outcome.save_inner_state
        )

        def restore() -> tuple[optax.OptState, Average | None]:
            inner_state = _snapshot.restored_inner_state(options, self.inner, live, snapshot)
            if state.average is None:
                return inner_state, None
            best = _snapshot.restored(state.average.mean_model, snapshot.best_model)
            return inner_state, Average(jnp.zeros_like(state.average.num_samples), best)

        reverting = outcome.ledger.unpacked().revert_steps_left > 0
        inner_state, average = when(reverting | landed, restore, (live, state.average))
        return state._replace(
            ledger=outcome.ledger,
            rule_state=outcome.rule_state,
            snapshot=snapshot,
            inner_state=inner_state,
            average=average,
        )
