"""What a rule is, and the terms in which rules compare values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

KEEP, CUT, REVERT = 0, 1, 2
_TOLERANCE = 0.01  # A smaller change, as a share of the value, is taken for noise.

type Verdict = tuple[Any, Any, Any, Any]


class Rule(NamedTuple):
    """A pure function of scalars that decides what a held-out value means.

    Lower is better: under `mode="max"` the controller negates the values. A rule sees finite
    numbers only; a non-finite value arrives as a huge one, and always reverts.

    Attributes:
      init: `baseline -> state`.
      decide: `(state, value, best, scale) -> (state, KEEP | CUT | REVERT, scale, done)`, where
        `best` is the best value before this one.
      reference: `state -> ` the value that the next one is compared with, for `info` and `plot`.
        The best value, if not given.
      extras: Further keywords that `decide` takes: `"step"`, the count of `update` calls, and
        `"descent"`, the fall in training loss that the gradient predicts for one step.
    """

    init: Callable[[jax.Array], Any]
    decide: Callable[..., Verdict]
    reference: Callable[[Any], jax.Array] | None = None
    extras: tuple[str, ...] = ()


def action(*, cut: jax.Array | bool, revert: jax.Array | bool) -> jax.Array:
    """The code of the strongest action asked for."""
    return jnp.where(revert, REVERT, jnp.where(cut, CUT, KEEP))


def differs(value: jax.Array, reference: jax.Array, share: float = _TOLERANCE) -> jax.Array:
    return jnp.abs(value - reference) > share * jnp.abs(reference)


def exceeds(value: jax.Array, reference: jax.Array) -> jax.Array:
    return (value > reference) & differs(value, reference)


def huge(value: jax.Array) -> float:
    """Stands in for a non-finite `value`: worse than any other, yet finite."""
    return float(jnp.finfo(value.dtype).max)
