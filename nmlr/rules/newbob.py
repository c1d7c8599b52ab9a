"""NewBob, as four toolkits have it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nmlr import _validate
from nmlr._controller import Controller, control
from nmlr._rule import Rule, Verdict, action, huge

# The gain below which the rate is cut, and the gain below which the run is done.
_THRESHOLDS = {
    "kaldi": (0.01, 0.001),
    "quicknet": (0.5, 0.5),
    "speechbrain": (0.0025, None),
    "returnn": (0.01, None),
}


class NewBobState(NamedTuple):
    previous_heldout: jax.Array
    halving: jax.Array


def newbob(
    inner: optax.GradientTransformation | None = None,
    variant: str = "kaldi",
    *,
    factor: float = 0.5,
    threshold: float | None = None,
    stop_threshold: float | None = None,
    **options: Any,
) -> Controller:
    """Cuts the rate when one check gains too little on the one before.

    Args:
      inner: The optimizer to wrap, or None to be the last link of a chain.
      variant: `"kaldi"` and `"quicknet"` revert, and once they have cut they cut at every check;
        `"speechbrain"` and `"returnn"` decide afresh each time. `"quicknet"` measures absolute
        gains and expects an error rate in percent; the others measure relative gains.
      factor: What a cut multiplies the scale by.
      threshold: The gain below which to cut. By default, the variant's own.
      stop_threshold: The gain below which `done` turns true, once cutting has begun; for
        `"kaldi"` and `"quicknet"`. By default, the variant's own.
      **options: `every`, `heldout_fn` and the others of `nmlr.control`.

    Example:
      >>> import nmlr, optax, jax.numpy as jnp
      >>> tx = nmlr.newbob(optax.sgd(0.1))
      >>> params, state = jnp.ones(2), tx.init(jnp.ones(2))
      >>> for value in (90, 45, 44.7, 43):
      ...     params, state = tx.check(params, state, value)
      >>> print(nmlr.info(state).scale)
      0.25
    """
    _validate.choice("variant", variant, _THRESHOLDS)
    _validate.number("factor", factor, below=1, zero=False)
    cut_below, stop_below = _THRESHOLDS[variant]
    if threshold is not None:
        _validate.number("threshold", threshold)
        cut_below = threshold
    if stop_threshold is not None:
        _validate.choice("variant", variant, ("kaldi", "quicknet"))
        _validate.number("stop_threshold", stop_threshold)
        stop_below = stop_threshold

    def decide(state: NewBobState, value: jax.Array, best: jax.Array, scale: jax.Array) -> Verdict:
        previous, halving = state
        revert = {"kaldi": value >= previous, "quicknet": value > previous}.get(
            variant, value == huge(value)
        )
        gain = jnp.where(revert, 0, previous - value)
        unit: Any = {"quicknet": 1, "returnn": jnp.abs(value)}.get(variant, jnp.abs(previous))
        cut = halving | revert | (gain < cut_below * unit)
        done = False if stop_below is None else halving & (revert | (gain < stop_below * unit))
        state = NewBobState(jnp.where(revert, best, value), cut & (stop_below is not None))
        return state, action(cut=cut, revert=revert), jnp.where(cut, scale * factor, scale), done

    rule = Rule(
        init=lambda baseline: NewBobState(baseline, jnp.array(False)),
        decide=decide,
        reference=lambda state: state.previous_heldout,
    )
    return control(inner, rule, **options)
