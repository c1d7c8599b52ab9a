"""Keskar & Saon's nonmonotone rule (Algorithm 1)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nmlr import _validate
from nmlr._controller import Controller, control
from nmlr._rule import Rule, Verdict, action, huge

_LONGEST_HISTORY = 100_000


class Window(NamedTuple):
    """A ring buffer. It opens filled with the baseline, which leaves its maximum right."""

    recent_values: jax.Array
    num_recorded: jax.Array


def open_window(baseline: jax.Array, history: int) -> Window:
    return Window(jnp.full(history, baseline, baseline.dtype), jnp.int32(1))


def record(window: Window, value: jax.Array) -> Window:
    values, count = window
    return Window(
        jnp.where(jnp.arange(values.size, dtype=count.dtype) == count % values.size, value, values),
        count + 1,
    )


def latest(window: Window) -> jax.Array:
    values, count = window
    return values[(count - 1) % values.size]


def worst(window: Window) -> jax.Array:
    return window.recent_values.max()


def nonmonotone(
    inner: optax.GradientTransformation | None = None,
    *,
    history: int = 5,
    factor: float = 0.5,
    margin: float = 0.01,
    armijo: float | None = None,
    revert: bool = True,
    **options: Any,
) -> Controller:
    """Compares each held-out value with the worst of the last `history`.

    A worse value reverts to the best checkpoint and cuts the rate. Too small a gain cuts it, once
    the window is full. Anything else keeps it.

    Args:
      inner: The optimizer to wrap, or None to be the last link of a chain.
      history: The window's length, J in the paper.
      factor: What a cut multiplies the scale by.
      margin: The gain that is enough, as a share of the value's magnitude.
      armijo: The paper's epsilon. If given, a gain of `armijo * eta * |g|^2` is enough, and
        `margin` is not used.
      revert: If false, a worse but finite value only cuts.
      **options: `every`, `heldout_fn` and the others of `nmlr.control`.

    Example:
      >>> import nmlr, optax, jax, jax.numpy as jnp
      >>> loss = lambda w: jnp.sum(w**2)
      >>> tx = nmlr.nonmonotone(optax.sgd(10.0), every=5, heldout_fn=loss)  # Far too high.
      >>> params = jnp.ones(3)
      >>> state = tx.init(params)
      >>> for _ in range(60):
      ...     updates, state = tx.update(jax.grad(loss)(params), state, params)
      ...     params = optax.apply_updates(params, updates)
      >>> print(nmlr.info(state).reverts, loss(nmlr.best_params(state)) < 1e-6)
      4 True
    """
    _validate.integer("history", history, 1, _LONGEST_HISTORY)
    _validate.number("factor", factor, below=1, zero=False)
    _validate.number("margin", margin)
    _validate.choice("revert", revert, (False, True))
    if armijo is not None:
        _validate.number("armijo", armijo)

    def decide(
        window: Window, value: jax.Array, best: jax.Array, scale: jax.Array, descent: Any = None
    ) -> Verdict:
        reference = worst(window)
        enough = margin * jnp.abs(value) if armijo is None else armijo * jnp.fmax(descent, 0)
        worse = value > reference
        cut = worse | ((window.num_recorded >= history) & (value + enough > reference))
        reverted = worse & (revert | (value == huge(value)))
        window = record(window, jnp.where(reverted, best, value))
        return (
            window,
            action(cut=cut, revert=reverted),
            jnp.where(cut, scale * factor, scale),
            False,
        )

    extras = () if armijo is None else ("descent",)
    rule = Rule(lambda baseline: open_window(baseline, history), decide, worst, extras)
    return control(inner, rule, **options)
