"""Compares like with like when the held-out data change from check to check."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nmlr import _devices, _snapshot
from nmlr._options import Options
from nmlr._pacing import Pacing
from nmlr._rule import differs, exceeds
from nmlr._state import BEST_CONFIRMED, DATA_VARY, HAS_BEST, ControllerState, Model, flagged, has

_ROUNDING = 1e-5  # Two evaluations of one model on the same data may differ by this share.


def rebased(
    state: ControllerState,
    model: Model,
    value: jax.Array,
    evaluate: Callable[[Model], jax.Array],
    pacing: Pacing | None,
    options: Options,
) -> ControllerState:
    """`state`, with the values that it remembers moved to the data on which `model` gave `value`.

    The best model shows how far. It is evaluated again at the second check and at the first clear
    rise above it, and at every check once a value has been seen to change.
    """
    if pacing is None or pacing.map_values is None:
        return state

    def evaluate_best() -> jax.Array:
        return evaluate(_snapshot.restored(model, state.snapshot.best_model))

    ledger, sign = state.ledger.unpacked(), options.sign
    best = ledger.best_heldout
    rises = exceeds(sign * value, sign * best)
    confirmed = has(ledger, BEST_CONFIRMED) & (ledger.last_heldout != best)  # Or the best is new.
    in_doubt = has(ledger, DATA_VARY) | (ledger.num_checks == 1) | rises & ~confirmed
    due = in_doubt & has(ledger, HAS_BEST) & jnp.isfinite(value)
    again = _devices.when(due, evaluate_best, best)

    changed = jnp.isfinite(again) & differs(again, best, _ROUNDING)
    # A function that only hands on a value from elsewhere would seem flat for ever.
    vary = has(ledger, DATA_VARY) | changed & (again != value)
    moves = vary & changed

    def moved(values: Any) -> jax.Array:
        # In this order, a vast value from one bad batch leaves no rounding error behind.
        return jnp.where(moves, (values - sign * best) + sign * again, values)

    flags = flagged(ledger.flags, BEST_CONFIRMED, jnp.where(due, ~changed, confirmed))
    flags = flagged(flags, DATA_VARY, vary)
    ledger = ledger._replace(best_heldout=jnp.where(moves, again, best), flags=flags)
    rule_state = pacing.map_values(moved, state.rule_state)
    return state._replace(ledger=ledger.packed(), rule_state=rule_state)
