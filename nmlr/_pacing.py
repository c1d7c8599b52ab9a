"""When in-step checks happen, and what they judge."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nmlr import _trees
from nmlr._state import Model


class Pacing(NamedTuple):
    """Functions of (the count of `update` calls, the rule's state).

    Attributes:
      due: Whether this call checks.
      sampled: Whether this call's params join the average that the next check judges. Without
        it, a check judges the params themselves.
      envelope: A factor on the scale, from the count alone.
      first_scale: The scale before the first check.
    """

    due: Callable[[jax.Array, Any], jax.Array]
    sampled: Callable[[jax.Array, Any], jax.Array] | None = None
    envelope: Callable[[jax.Array], jax.Array] | None = None
    first_scale: float = 1.0


def regular(every: int) -> Pacing:
    return Pacing(due=lambda step, _: step % every == 0)


class Average(NamedTuple):
    """The running mean of (params, model state) since the last check."""

    num_samples: jax.Array
    mean_model: Model


def emptied(average: Average | None, condition: jax.Array | bool) -> Average | None:
    if average is None:
        return None
    return average._replace(num_samples=jnp.where(condition, 0, average.num_samples))


def with_sample(average: Average, model: Model) -> Average:
    count = average.num_samples + 1

    def blend(mean: jax.Array, new: jax.Array) -> jax.Array:
        if not _trees.is_inexact(new):
            return new
        wide = _trees.widened(mean)
        blended = wide + (_trees.widened(new) - wide) / count.astype(wide.dtype)
        return jnp.where(count == 1, new, blended.astype(mean.dtype))

    mean = average.mean_model
    return Average(count, jax.tree.map(blend, mean, _trees.cast_like(mean, model)))
