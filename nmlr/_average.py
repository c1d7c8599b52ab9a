"""A running average of the model, and how far the params stray from it."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from nmlr import _reductions, _trees
from nmlr._pacing import Average
from nmlr._state import Model

_STRAIGHT = 0.9  # The cosine of the params' motion with the params at which no spread is left.
_SLUGGISH = 0.05  # A leaf that moves less than this share of what the others do is discounted.
_TINY = 1e-12  # Keeps ratios of squares within float32.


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

    The size leaves out frozen leaves, and is not fooled by small initial weights. Motion from or
    to the origin is discounted: params that grow or shrink have no settled size to compare with.
    """
    if average is None:
        return jnp.float32(0)
    params, mean = jax.lax.stop_gradient((params, average.mean_model[0]))
    pairs = zip(jax.tree.leaves(params), jax.tree.leaves(mean), strict=True)
    sums = [(*_products(a, b), _usual_size(b)) for a, b in pairs if _trees.is_inexact(a)]
    gaps, sizes, overlaps, usual = (jnp.array([s[i] for s in sums], jnp.float32) for i in range(4))
    both = jnp.sum(jnp.sqrt(gaps) * jnp.sqrt(sizes))
    known = (average.num_samples > 0) & (both > 0) & jnp.isfinite(both)
    gap, both = jnp.where(known, gaps.sum(), 1), jnp.where(known, both, 1)
    # `gap / both` is the relative motion of the leaves that move most.
    least_motion = jnp.maximum(_SLUGGISH * gap / both, _TINY)
    counted = jnp.minimum(jnp.maximum(sizes, usual), gaps / least_motion**2)
    wandering = jnp.clip(2 * (1 - jnp.abs(overlaps.sum()) / both / _STRAIGHT), 0, 1)
    ratio = jnp.minimum(gap / jnp.where(known, counted.sum(), 1), 1 / _TINY)
    return jnp.where(known, jnp.sqrt(ratio) * wandering, 0)


def _usual_size(leaf: jax.Array) -> float:
    """As a squared norm."""
    return leaf.size * _trees.usual_element(leaf) ** 2 if leaf.ndim > 1 else 0.0


def _products(param: Any, mean: jax.Array) -> list[jax.Array]:
    mean = _trees.widened(mean)
    gap = _trees.widened(param) - mean
    pairs = (gap, gap), (mean, mean), (gap, mean)
    return _reductions.totals([(a * b.conj()).real.astype(jnp.float32) for a, b in pairs])
