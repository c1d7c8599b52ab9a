"""Reduce-on-plateau, counted in checks."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nmlr import _validate
from nmlr._controller import Controller, control
from nmlr._rule import Rule, Verdict, action, huge


class PlateauState(NamedTuple):
    """`value_to_beat` moves only on a gain beyond the tolerances, so small gains add up."""

    value_to_beat: jax.Array
    num_misses: jax.Array
    cooldown_left: jax.Array


def plateau(
    inner: optax.GradientTransformation | None = None,
    *,
    factor: float = 0.1,
    patience: int = 10,
    cooldown: int = 0,
    rtol: float = 1e-4,
    atol: float = 0.0,
    revert: bool = False,
    **options: Any,
) -> Controller:
    """Cuts the rate after `patience` checks in a row without a new best.

    Args:
      inner: The optimizer to wrap, or None to be the last link of a chain.
      factor: What a cut multiplies the scale by.
      patience: Misses in a row that cause a cut. 0 acts as 1.
      cooldown: Checks after a cut whose misses do not count.
      rtol: The gain that counts as a new best, as a share of the best's magnitude.
      atol: An absolute gain, needed on top of that.
      revert: Whether a cut also returns to the best checkpoint.
      **options: `every`, `heldout_fn` and the others of `nmlr.control`.

    Example:
      >>> import nmlr, optax, jax.numpy as jnp
      >>> tx = nmlr.plateau(optax.sgd(0.1), factor=0.5, patience=2)
      >>> params, state = jnp.ones(2), tx.init(jnp.ones(2))
      >>> for value in (2.0, 1.0, 1.1, 1.2):
      ...     params, state = tx.check(params, state, value)
      >>> print(nmlr.info(state).scale)
      0.5
    """
    _validate.number("factor", factor, below=1, zero=False)
    _validate.integer("patience", patience, 0)
    _validate.integer("cooldown", cooldown, 0)
    _validate.number("rtol", rtol, below=1)
    _validate.number("atol", atol)
    _validate.choice("revert", revert, (False, True))

    def decide(state: PlateauState, value: jax.Array, best: jax.Array, scale: jax.Array) -> Verdict:
        to_beat, misses, cooling = state
        gained = value < to_beat - rtol * jnp.abs(to_beat) - atol
        misses = jnp.where(gained | (cooling > 0), 0, misses + 1)
        cut = (misses >= max(patience, 1)) | (value == huge(value))
        state = PlateauState(
            value_to_beat=jnp.where(gained, value, to_beat),
            num_misses=jnp.where(cut, 0, misses),
            cooldown_left=jnp.where(cut, cooldown, jnp.maximum(cooling - 1, 0)),
        )
        decision = action(cut=cut, revert=cut & revert & (value > best))
        return state, decision, jnp.where(cut, scale * factor, scale), False

    rule = Rule(
        init=lambda baseline: PlateauState(baseline, jnp.int32(0), jnp.int32(0)),
        decide=decide,
        reference=lambda state: state.value_to_beat,
    )
    return control(inner, rule, **options)
