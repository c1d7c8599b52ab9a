"""Refuses, while tracing, the calls that could not work."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from nmlr import _devices, _locate, _trees, _validate
from nmlr._options import Options
from nmlr._pacing import Pacing
from nmlr._rule import Rule
from nmlr._state import ControllerState, Model

NEVER_CALLED = (
    "`every` must be a positive integer when `heldout_fn` or `heldout_data` is given, got None: "
    "no check would run. Set `every`, or report values with `tx.check` alone."
)


def check_parts(inner: Any, rule: Any, pacing: Pacing | None) -> None:
    if inner is not None and not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise TypeError(
            f"`inner` must be an optax transformation such as `optax.adam(1e-3)`, or None, "
            f"got {inner!r}."
        )
    if not isinstance(rule, Rule):
        raise TypeError(f"`rule` must be an `nmlr.Rule`, got {rule!r}.")
    averaged = ("spread", "by_matrix", "traits") if pacing and pacing.sampling else ()
    for name in rule.extras:
        _validate.choice("extras", name, ("step", "descent", *averaged))


def check_params(params: Any) -> None:
    if params is None:
        raise ValueError(
            "`params` must be the current parameters, got None. "
            "Call `tx.update(grads, state, params)`."
        )
    if _trees.find(params, optax.MaskedNode):
        raise ValueError(
            "`params` must be the whole model, got a tree with `MaskedNode` holes. Put nmlr "
            "outside `optax.masked` and `optax.partition`: `nmlr.nonmonotone(optax.masked(...))`."
        )


def check_placement(state: Any) -> None:
    if _locate.is_misplaced(state):
        raise ValueError(
            "nmlr must be outside `optax.MultiSteps` and `optax.apply_if_finite`, got it inside: "
            "a revert would not reach their state. Use `nmlr.nonmonotone(optax.MultiSteps(...))`."
        )


def check_state(state: ControllerState, params: Any, rule_template: Any, options: Options) -> None:
    check_params(params)
    _devices.require_axis_name(options.axis_name)
    expected, got = _trees.shapes(rule_template), _trees.shapes(state.rule_state)
    if expected != got:
        raise ValueError(
            f"`state` must come from this rule with the same `history`: its rule state has shapes "
            f"{got}, and this optimizer's has {expected}. Build the optimizer as it was saved, "
            "and unreplicate a `pmap` state before using it outside `pmap`."
        )
    expected, got = _trees.shapes(state.snapshot.best_model[0]), _trees.shapes(params)
    if expected != got:
        raise ValueError(f"`params` must have the shapes given to `init`, {expected}, got {got}.")


def check_model_state(state: ControllerState, model_state: Any) -> None:
    expected, got = _trees.shapes(state.live_model_state), _trees.shapes(model_state)
    if expected != got:
        raise ValueError(
            "`model_state` must be given both at construction and at every `update`, with the "
            f"same shapes: construction had {expected or None}, got {got or None}. With a Flax "
            "`TrainState`, which drops keywords, use `nmlr.apply_gradients`."
        )


def evaluator(
    options: Options,
    pacing: Pacing | None,
    state: ControllerState,
    heldout_fn: Callable[..., Any] | None,
    data: Any,
) -> Callable[[Model], jax.Array] | None:
    """What gives a model's held-out value, or None if this controller has no in-step checks."""
    if pacing is None:
        if heldout_fn is not None or data is not None:
            raise ValueError(NEVER_CALLED)
        return None
    function = options.heldout_fn if heldout_fn is None else heldout_fn
    if not callable(function):
        raise ValueError(
            f"`heldout_fn` must be a function when checks run inside `update`, got {function!r}. "
            "Give it at construction if your framework drops the keywords of `update`."
        )

    def evaluate(model: Model) -> jax.Array:
        params, model_state = model
        arguments = (argument for argument in (model_state, data) if argument is not None)
        value = function(params, *arguments)
        return heldout_value("The result of `heldout_fn`", value, state, options)

    return evaluate


def heldout_value(name: str, value: Any, state: ControllerState, options: Options) -> jax.Array:
    """`value` in the ledger's dtype, and the same on all replicas."""
    value = _validate.scalar(name, value, state.ledger.unpacked().best_heldout.dtype)
    return _devices.mean(value, options.axis_name)


def descent(value: Any, dtype: Any) -> jax.Array:
    if value is None:
        raise ValueError(
            "`descent` must be the inner rate times the squared gradient norm when the Armijo "
            "test runs in `tx.check` or in a last link, which see no gradient, got None."
        )
    return _validate.scalar("`descent`", value, dtype)
