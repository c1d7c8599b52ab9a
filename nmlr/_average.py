"""A running average of the model, and how far the params stray from it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nmlr import _trees
from nmlr._state import Model

# Cosines between the params' motion and the params, over which growth stops counting as spread.
_GROWTH_FROM, _GROWTH_UNTIL = 0.5, 0.9


class Average(NamedTuple):
    """The mean of (params, model state). The samples are counted from the last revert."""

    num_samples: jax.Array
    mean_model: Model


def emptied(average: Average | None, condition: jax.Array) -> Average | None:
    if average is None:
        return None
    return average._replace(num_samples=jnp.where(condition, 0, average.num_samples))


def with_sample(average: Average, model: Model, weight: jax.Array) -> Average:
    """A plain mean until a sample's share falls to `weight`, and an exponential one from then."""
    count = average.num_samples + 1
    weight = jnp.maximum(weight, 1 / count.astype(weight.dtype))

    def blend(mean: jax.Array, new: jax.Array) -> jax.Array:
        if not _trees.is_inexact(new):
            return new
        wide = _trees.widened(mean)
        blended = wide + (_trees.widened(new) - wide) * weight.astype(wide.dtype)
        return jnp.where(count == 1, new, blended.astype(mean.dtype))

    mean = average.mean_model
    return Average(count, jax.tree.map(blend, mean, _trees.cast_like(mean, model)))


@jax.jit
def spread(average: Average | None, params: optax.Params) -> jax.Array:
    """The distance of the params from their average, over the size of the average.

    Each leaf counts by how far it moves, so frozen ones do not count at all. Params that move
    straight from or to the origin have not reached their size yet, and have no spread.
    """
    if average is None:
        return jnp.float32(0)
    params, mean = jax.lax.stop_gradient((params, average.mean_model[0]))
    pairs = zip(jax.tree.leaves(params), jax.tree.leaves(mean), strict=True)
    sums = [_products(*pair) for pair in pairs if _trees.is_inexact(pair[0])]
    gaps, sizes, overlaps = jnp.array(sums).reshape(-1, 3).T
    both = jnp.sum(jnp.sqrt(gaps) * jnp.sqrt(sizes))
    known = (average.num_samples > 0) & (both > 0) & jnp.isfinite(both)
    both = jnp.where(known, both, 1)
    grown = (_GROWTH_UNTIL - jnp.abs(overlaps.sum()) / both) / (_GROWTH_UNTIL - _GROWTH_FROM)
    return jnp.where(known, gaps.sum() / both * jnp.clip(grown, 0, 1), 0)


def _products(param: Any, mean: jax.Array) -> jax.Array:
    mean = jnp.atleast_1d(_trees.widened(mean))
    gap = _trees.widened(param).reshape(mean.shape) - mean
    pairs = (gap, gap), (mean, mean), (gap, mean)
    terms = tuple((a * b.conj()).real.astype(jnp.float32) for a, b in pairs)
    # One pass for all three; separate sums would each store their terms on a CPU.
    rows = jax.lax.reduce(
        terms, (jnp.float32(0),) * 3, lambda *both: jax.tree.map(jnp.add, *both), [mean.ndim - 1]
    )
    return jnp.stack([row.sum() for row in rows])
