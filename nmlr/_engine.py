"""Acts on every rule's decisions, for checks inside `update` and for `tx.check` alike.

An idle step copies nothing because each `when` hands its operand through untouched, and because
each one that writes a buffer depends on those that read it: judge, then save, then restore, then
the inner update. XLA copies whatever it cannot order.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from nmlr import _devices, _inner, _inputs, _judge, _locate, _snapshot, _steps, _trees, _validate
from nmlr._devices import when
from nmlr._options import Options
from nmlr._pacing import Average, Pacing, emptied, with_sample
from nmlr._rule import REVERT, Rule
from nmlr._state import REVERT_FAILED, ControllerState, Ledger, Model, Snapshot, flagged

S = TypeVar("S")
Outcome = tuple[Ledger, Any, jax.Array]


class Engine:
    def __init__(
        self,
        inner: optax.GradientTransformation | None,
        rule: Rule,
        options: Options,
        pacing: Pacing | None,
    ) -> None:
        _inputs.check_parts(inner, rule)
        self.last_link = inner is None
        self.inner = optax.with_extra_args_support(optax.identity() if inner is None else inner)
        self.rule, self.options, self.pacing = rule, options, pacing
        self.rule_template = jax.eval_shape(rule.init, jax.ShapeDtypeStruct((), jnp.float32))
        # So that an eager check is one dispatch and not hundreds.
        self.assess = jax.jit(self._assess)

    def init(self, params: optax.Params) -> ControllerState:
        _inputs.check_params(params)
        options, pacing = self.options, self.pacing
        model = (params, options.model_state)
        inner_state = self.inner.init(params)
        ledger = _judge.open_ledger(pacing.first_scale if pacing else 1.0)
        detect_warmup = options.warmup is None
        return ControllerState(
            num_updates=jnp.int32(0),
            ledger=ledger,
            rule_state=_trees.copy(self.rule.init(ledger.best_heldout)),
            inner_state=inner_state,
            live_model_state=_trees.copy(options.model_state),
            snapshot=_snapshot.stored(options, _snapshot.contents(options, model, inner_state)),
            warmup_end=_inner.warmup_end(self.inner, inner_state, params) if detect_warmup else None,
            average=Average(jnp.int32(0), _trees.copy(model)) if pacing and pacing.sampled else None,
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
        evaluate = _inputs.evaluator(self.options, self.pacing, heldout_fn, heldout_data)
        model_state = _trees.cast_like(state.live_model_state, model_state)
        state = state._replace(num_updates=optax.safe_increment(state.num_updates))

        def inner_update(inner_state: optax.OptState) -> tuple[optax.Updates, optax.OptState]:
            return self.inner.update(updates, inner_state, params, **extra_args)

        def find_descent(inner_state: optax.OptState) -> Any:
            if descent is None and "descent" in self.rule.extras and not self.last_link:
                return _steps.descent(updates, inner_update(inner_state)[0])
            return descent

        if evaluate is not None:
            state = self._check_if_due(state, params, evaluate, find_descent)
        step, inner_state = inner_update(state.inner_state)
        scale = state.ledger.rate_scale
        if self.pacing and self.pacing.envelope:
            envelope = self.pacing.envelope(state.num_updates).astype(scale.dtype)
            state, scale = state._replace(envelope=envelope), scale * envelope
        step, altered = _steps.scaled(step, params, scale), scale != 1

        if evaluate is not None:
            reverting, best = state.ledger.revert_steps_left > 0, state.snapshot
            altered |= reverting

            def back() -> tuple[optax.Updates, Any]:
                target = _snapshot.restored((params, model_state), best.best_model)
                return _steps.way_back(step, params, target[0]), target[1]

            if self.options.offload:
                step, model_state = when(reverting, back, (step, model_state))
            else:  # A `where` fuses with the inner update; a branch here would break that.
                step, model_state = _trees.select(reverting, back(), (step, model_state))
        inner_state = _inner.without_cached_gradient(inner_state, altered)
        return step, state._replace(inner_state=inner_state, live_model_state=model_state)

    def check(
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
        own = _locate.unboxed(boxed, self.rule_template)
        model = (params, own.live_model_state)

        outcome = self._judge(own, model, "`value`", value, descent)
        own = self._act(own, model, outcome)
        # This also ends an in-step revert that was under way.
        revert = (own.ledger.last_decision == REVERT) | (own.ledger.revert_steps_left > 0)
        best = own.snapshot.best_model
        params, model_state = when(revert, lambda: _snapshot.restored(model, best), model)
        own = self._restore_inner_state(own, revert)._replace(
            ledger=own.ledger._replace(revert_steps_left=own.ledger.revert_steps_left * 0),
            live_model_state=model_state,
            average=emptied(own.average, True),
        )
        return params, _trees.replace(state, ControllerState, lambda _: _trees.like(boxed, own))

    def _check_if_due(
        self,
        state: ControllerState,
        params: optax.Params,
        evaluate: Callable[..., Any],
        find_descent: Callable[[optax.OptState], Any],
    ) -> ControllerState:
        assert self.pacing is not None
        step, left = state.num_updates, state.ledger.revert_steps_left
        due = (state.ledger.num_checks == 0) | self.pacing.due(step, state.rule_state)

        model = (params, state.live_model_state)
        if self.pacing.sampled:
            sampled = due | (self.pacing.sampled(step, state.rule_state) & (left == 0))
            sample = functools.partial(with_sample, state.average, model)
            average = when(sampled, sample, state.average)
            state, model = state._replace(average=emptied(average, due)), average.mean_model

        def attend(before: ControllerState = state) -> Outcome:
            descent = find_descent(before.inner_state)
            name = "The result of `heldout_fn`"
            return self._judge(before, model, name, evaluate(*model), descent)

        def landed(before: ControllerState = state) -> jax.Array:
            best = _snapshot.fetch(before.snapshot.best_model[0])
            missed = _trees.any_leaf(lambda a, b: jnp.any(a != b), params, best)
            missed = _devices.mean(missed.astype(jnp.float32), self.options.axis_name) > 0
            return flagged(before.ledger.flags, REVERT_FAILED, missed)

        ledger = state.ledger._replace(flags=when(left == 1, landed, state.ledger.flags))
        state = state._replace(ledger=ledger)
        outcome = when(due, functools.partial(attend, state), (ledger, state.rule_state, due))
        state = self._act(state, model, outcome)

        fresh_revert = due & (state.ledger.last_decision == REVERT)
        now_left = jnp.where(fresh_revert, _steps.REVERT_STEPS, jnp.maximum(left - 1, 0))
        state = state._replace(ledger=state.ledger._replace(revert_steps_left=now_left))
        # Undoes what the gradients of the rejected and half-restored params did to the inner state.
        return self._restore_inner_state(state, (left > 0) & (now_left == 0))

    def _judge(
        self, state: ControllerState, model: Model, name: str, value: Any, descent: Any
    ) -> Outcome:
        dtype = state.ledger.rate_scale.dtype
        value = _validate.scalar(name, value, dtype)
        descent = _inputs.descent(self.rule, descent, dtype)
        return self.assess(state._replace(snapshot=None, average=None), model, value, descent)

    def _assess(self, state: ControllerState, model: Model, value: jax.Array, descent: Any) -> Outcome:
        """Judges `value`, which counts as NaN if the model or the optimizer is poisoned."""
        params, model_state = model
        ledger, axis_name = state.ledger, self.options.axis_name
        # In mid-revert the inner state is about to be replaced, so its health is no matter.
        settled = ledger.revert_steps_left == 0
        poisoned = (
            _trees.any_leaf(lambda leaf: jnp.isnan(_trees.total(leaf)), params)
            | _trees.any_leaf(lambda leaf: ~jnp.isfinite(_trees.total(leaf)), model_state)
            | (settled & _inner.is_poisoned(state.inner_state, self.inner.init(params)))
        )
        value = _devices.mean(jnp.where(poisoned, jnp.nan, value), axis_name)
        if state.warmup_end is None:
            warming = state.num_updates < (self.options.warmup or 0)
        else:
            warming = _inner.schedule_step(state.inner_state) < state.warmup_end
        extras = {"step": state.num_updates}
        if descent is not None:
            extras["descent"] = ledger.rate_scale * _devices.mean(descent, axis_name)
        return _judge.judge(self.rule, self.options, ledger, state.rule_state, value, warming, extras)

    def _act(self, state: ControllerState, model: Model, outcome: Outcome) -> ControllerState:
        """Records `outcome`, and saves the model if it is the new best."""
        ledger, rule_state, improved = outcome
        old, new = state.snapshot, _snapshot.contents(self.options, model, state.inner_state)
        # In mid-revert the inner state that goes with the model is the one already saved.
        settled = state.ledger.revert_steps_left == 0
        snapshot = Snapshot(
            _snapshot.saved(self.options, old.best_model, new.best_model, improved),
            _snapshot.saved(self.options, old.inner_leaves, new.inner_leaves, improved & settled),
        )
        return state._replace(ledger=ledger, rule_state=rule_state, snapshot=snapshot)

    def _restore_inner_state(self, state: ControllerState, wanted: jax.Array) -> ControllerState:
        live = state.inner_state
        restore = functools.partial(
            _snapshot.restored_inner_state, self.options, self.inner, live, state.snapshot
        )
        return state._replace(inner_state=when(wanted, restore, live))
