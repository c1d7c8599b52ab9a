"""A running average of the model."""

import functools

import jax
import jax.numpy as jnp

from nmlr import _trees
from nmlr._pacing import Average
from nmlr._state import Model


def with_sample(average: Average, model: Model, weight: jax.Array) -> Average:
    """A plain mean until a sample's share falls to `weight`, and an exponential one from then."""
    count = average.num_samples + 1
    weight = jnp.maximum(weight, 1 / count.astype(weight.dtype))
    weight, first = _trees.computed_once((weight, count == 1))
    blend = functools.partial(_blend, weight=weight, first=first)
    mean = average.mean_model
    return Average(count, jax.tree.map(blend, mean, _trees.cast_like(mean, model)))


@jax.jit
def _blend(mean: jax.Array, new: jax.Array, weight: jax.Array, first: jax.Array) -> jax.Array:
    if not _trees.is_inexact(new):
        return new
    wide = _trees.widened(mean)
    blended = wide + (_trees.widened(new) - wide) * weight.astype(wide.dtype)
    return jnp.where(first | jnp.isinf(mean), new, blended.astype(mean.dtype))
