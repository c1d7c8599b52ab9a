"""The one controller that acts on every rule's decisions."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from nmlr import _devices, _inner, _inputs, _judge, _locate, _options, _snapshot, _trees, _validate
from nmlr._devices import when
from nmlr._options import Options
from nmlr._pacing import Average, Pacing, regular, with_sample
from nmlr._rule import REVERT, Rule
from nmlr._state import REVERT_FAILED, ControllerState, Ledger, flagged

S = TypeVar("S")


class Controller(optax.GradientTransformationExtraArgs):
    """An optax transformation with one more function, `check`."""

    check: Callable[..., tuple[optax.Params, Any]]


def control(inner: optax.GradientTransformation | None, rule: Rule, **options: Any) -> Controller:
    """Scales the updates of `inner` as `rule` decides, and reverts when it says so.

    Args:
      inner: The optimizer to wrap, or None to be the last link of a chain.
      rule: See `nmlr.Rule`.
      **options: The options that every nmlr rule takes:

        every: Check at the first `update` and at each `every`-th. Without it, report values
          with `tx.check`.
        heldout_fn: `(params[, model_state][, heldout_data]) -> scalar`, here or per `update`.
        axis_name: The `pmap` or `shard_map` axis, or axes, to average the value over; `()` if
          each device trains a model of its own.
        mode: `"min"` for a loss, `"max"` for a score.
        min_scale: The scale's floor, at which `done` turns true.
        warmup: Steps during which slow progress causes no cut. By default, until the inner
          optimizer's schedule peaks.
        model_state: The initial non-trained state, such as BatchNorm statistics. The optimizer
          state then carries it: see `nmlr.model_state`.
        snapshot: `"full"`, or `"params"` to save memory and restart the inner state at a revert.
        offload: Keep the snapshot in host memory.

    Example:
      >>> import nmlr, optax, jax.numpy as jnp
      >>> def decide(state, value, best, scale):
      ...     worse = value > best
      ...     action = jnp.where(worse, nmlr.REVERT, nmlr.KEEP)
      ...     return state, action, jnp.where(worse, scale / 4, scale), False
      >>> tx = nmlr.control(optax.sgd(0.1), nmlr.Rule(init=lambda baseline: (), decide=decide))
      >>> params, state = tx.check(jnp.ones(2), tx.init(jnp.ones(2)), 1.0)
      >>> params, state = tx.check(params + 5, state, 2.0)
      >>> print(params, nmlr.info(state).scale)
      [1. 1.] 0.25
    """
    parsed = _options.parse(options)
    if parsed.every is None and parsed.heldout_fn is not None:
        raise ValueError(_inputs.NEVER_CALLED)
    return build(inner, rule, parsed, None if parsed.every is None else regular(parsed.every))


def build(
    inner: optax.GradientTransformation | None, rule: Rule, options: Options, pacing: Pacing | None
) -> Controller:
    engine = _Engine(inner, rule, options, pacing)
    controller = Controller(engine.init, engine.update)
    controller.check = engine.check
    return controller


class _Engine:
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
        inner_state = self.inner.init(params)
        ledger = _judge.open_ledger(pacing.first_scale if pacing else 1.0)
        zero = jnp.zeros_like(ledger.rate_scale)
        snapshot = _trees.copy(_snapshot.take(options, params, options.model_state, inner_state))
        average = None
        if pacing and pacing.sampled:
            average = Average(jnp.int32(0), _trees.copy((params, options.model_state)))
        detect_warmup = options.warmup is None
        return ControllerState(
            num_updates=jnp.int32(0),
            ledger=ledger,
            rule_state=_trees.copy(self.rule.init(zero)),
            inner_state=inner_state,
            live_model_state=_trees.copy(options.model_state),
            snapshot=_snapshot.to_store(options, snapshot),
            warmup_end=_inner.warmup_end(self.inner, inner_state, params) if detect_warmup else None,
            last_descent=zero if "descent" in self.rule.extras else None,
            average=average,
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
        raw_grads: optax.Updates | None = None,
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
          raw_grads: The gradients, for the Armijo test in a last link.
          **extra_args: Passed to the inner optimizer.
        """
        _inputs.check_state(state, params, self.rule_template, self.options)
        _inputs.check_model_state(state, model_state)
        evaluate = _inputs.evaluator(self.options, self.pacing, heldout_fn, heldout_data)
        state = state._replace(num_updates=optax.safe_increment(state.num_updates))
        if evaluate is not None:
            state = self._check_in_step(state, params, evaluate)

        step, inner_state = self.inner.update(updates, state.inner_state, params, **extra_args)
        scale = state.ledger.rate_scale
        if self.pacing and self.pacing.envelope:
            scale *= self.pacing.envelope(state.num_updates, state.rule_state).astype(scale.dtype)
        step = _snapshot.scaled(step, params, scale)
        model_state = _trees.cast_like(state.live_model_state, model_state)

        if state.last_descent is not None:
            grads = _inputs.gradients(self.last_link, updates, raw_grads)
            state = state._replace(last_descent=_descent(grads, step, scale.dtype))
        changed = scale != 1
        if evaluate is not None:
            reverting = state.ledger.revert_steps_left > 0
            step, model_state = self._steer_back(reverting, state, params, step, model_state)
            changed |= reverting
        inner_state = _inner.without_cached_gradient(inner_state, changed)
        return step, state._replace(inner_state=inner_state, live_model_state=model_state)

    def check(self, params: optax.Params, state: S, value: Any) -> tuple[optax.Params, S]:
        """Judges `value`, the held-out result of `params`, and reverts at once if need be.

        Args:
          params: The params that were evaluated.
          state: The optimizer state, or anything that holds it.
          value: A scalar. The first is the baseline.

        Returns:
          The params and the state to go on with.
        """
        _inputs.check_placement(state)
        boxed = _locate.locate(state)
        _inputs.check_state(boxed, params, self.rule_template, self.options)
        own = _locate.unboxed(boxed, self.rule_template)
        value = _validate.scalar("`value`", value, own.ledger.rate_scale.dtype)

        # An in-step revert that is under way ends here.
        unfinished = own.ledger.revert_steps_left > 0
        own = self._restore_inner_state(own, unfinished)
        own, improved = self._judge(own, (params, own.live_model_state), value)
        own = self._save(own, (params, own.live_model_state), improved)

        revert = unfinished | (own.ledger.last_decision == REVERT)
        own = self._restore_inner_state(own, revert)
        model, best = (params, own.live_model_state), own.snapshot[:2]
        params, model_state = when(revert, lambda: _trees.copy(_snapshot.restored(model, best)), model)
        ledger = own.ledger._replace(revert_steps_left=jnp.zeros_like(own.ledger.revert_steps_left))
        own = _with_new_average(own._replace(ledger=ledger, live_model_state=model_state), True)
        return params, _trees.replace(state, ControllerState, lambda _: _trees.like(boxed, own))

    def _check_in_step(
        self, state: ControllerState, params: optax.Params, evaluate: Callable[..., Any]
    ) -> ControllerState:
        """Each `when` passes its operands through untouched, so idle steps copy nothing."""
        assert self.pacing is not None
        step, left = state.num_updates, state.ledger.revert_steps_left
        # Restoring before the inner update, not after it, lets that update run in place.
        state = self._restore_inner_state(state, left > 0)
        due = (state.ledger.num_checks == 0) | self.pacing.due(step, state.rule_state)

        model = (params, state.live_model_state)
        if self.pacing.sampled:
            sampled = due | (self.pacing.sampled(step, state.rule_state) & (left == 0))
            average = when(sampled, functools.partial(with_sample, state.average, model), state.average)
            state, model = state._replace(average=average), average.mean_model

        def landed() -> jax.Array:
            best = _snapshot.fetch(state.snapshot.best_params)
            missed = _trees.any_element(jnp.not_equal, params, best).astype(jnp.float32)
            missed = _devices.mean(missed, self.options.axis_name) > 0
            return flagged(state.ledger.flags, REVERT_FAILED, missed)

        flags = when(left == 1, landed, state.ledger.flags)
        ledger = state.ledger._replace(flags=flags, revert_steps_left=jnp.maximum(left - 1, 0))
        state = state._replace(ledger=ledger)

        def judged() -> tuple[Ledger, Any, jax.Array]:
            value = _validate.scalar(
                "The result of `heldout_fn`", evaluate(*model), ledger.rate_scale.dtype
            )
            new, improved = self._judge(state, model, value)
            left = jnp.where(
                new.ledger.last_decision == REVERT, _snapshot.REVERT_STEPS, ledger.revert_steps_left
            )
            return new.ledger._replace(revert_steps_left=left), new.rule_state, improved

        new_ledger, rule_state, improved = when(due, judged, (ledger, state.rule_state, due))
        state = state._replace(ledger=new_ledger, rule_state=rule_state)
        return _with_new_average(self._save(state, model, improved), due)

    def _judge(
        self, state: ControllerState, model: Any, value: jax.Array
    ) -> tuple[ControllerState, jax.Array]:
        needed = state._replace(snapshot=None, average=None, live_model_state=None)  # type: ignore[arg-type]
        ledger, rule_state, improved = self.assess(needed, model, value)
        return state._replace(ledger=ledger, rule_state=rule_state), improved

    def _assess(
        self, state: ControllerState, model: Any, value: jax.Array
    ) -> tuple[Ledger, Any, jax.Array]:
        """Judges `value`, which counts as NaN if the model or the optimizer is poisoned."""
        params, model_state = model
        poisoned = (
            _trees.any_element(jnp.isnan, params)
            | _trees.any_element(lambda leaf: ~jnp.isfinite(leaf), model_state)
            | _inner.is_poisoned(state.inner_state, self.inner.init(params))
        )
        value = _devices.mean(jnp.where(poisoned, jnp.nan, value), self.options.axis_name)
        if state.warmup_end is None:
            warming = state.num_updates < (self.options.warmup or 0)
        else:
            warming = _inner.schedule_step(state.inner_state) < state.warmup_end
        extras = {"step": state.num_updates, "descent": state.last_descent}
        if state.last_descent is not None:
            extras["descent"] = _devices.mean(state.last_descent, self.options.axis_name)
        return _judge.judge(
            self.rule, self.options, state.ledger, state.rule_state, value, warming, extras
        )

    def _save(self, state: ControllerState, model: Any, improved: jax.Array) -> ControllerState:
        taken = _snapshot.take(self.options, model[0], model[1], state.inner_state)
        # An inner state may widen its dtypes at its first update.
        old = _trees.like(state.snapshot, _trees.cast_like(taken, state.snapshot))
        new = _trees.like(old, taken)
        snapshot = when(improved, lambda: _snapshot.to_store(self.options, _trees.copy(new)), old)
        return state._replace(snapshot=snapshot)

    def _restore_inner_state(self, state: ControllerState, wanted: jax.Array) -> ControllerState:
        live = state.inner_state
        if not jax.tree.leaves(live):
            return state
        restore = functools.partial(
            _snapshot.restored_inner_state, self.options, self.inner, live, state.snapshot
        )
        return state._replace(inner_state=when(wanted, lambda: _trees.copy(restore()), live))

    def _steer_back(
        self, reverting: jax.Array, state: ControllerState, params: Any, step: Any, model_state: Any
    ) -> tuple[optax.Updates, Any]:
        def back() -> tuple[optax.Updates, Any]:
            way = _snapshot.way_back(params, state.snapshot.best_params)
            way = jax.tree.map(
                lambda update, leaf: leaf if update is not None and _trees.is_inexact(leaf) else update,
                step,
                way,
                is_leaf=lambda node: node is None,
            )
            return way, _snapshot.restored(model_state, state.snapshot.best_model_state)

        if self.options.offload:
            return when(reverting, back, (step, model_state))
        # A `where` fuses with the inner update; a branch here would break that.
        return _trees.select(reverting, back(), (step, model_state))


def _with_new_average(state: ControllerState, wanted: jax.Array | bool) -> ControllerState:
    if state.average is None:
        return state
    count = jnp.where(wanted, 0, state.average.num_samples)
    return state._replace(average=state.average._replace(num_samples=count))


def _descent(grads: optax.Updates, step: optax.Updates, dtype: Any) -> jax.Array:
    """`-<grads, step>`, which is `eta * |g|^2` for SGD."""
    total = jnp.zeros((), dtype)
    for grad, update in zip(jax.tree.leaves(grads), jax.tree.leaves(step), strict=True):
        total -= jnp.sum(_trees.widened(grad) * _trees.widened(update)).real.astype(dtype)
    return jnp.where(jnp.isfinite(total), total, 0)
