"""How far the params stray from their running average."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nmlr import _pretraining, _reductions, _trees

_TINY = 1e-12  # Keeps ratios of squares within float32.
# From these sizes an element is taken for a mask, such as -1e9 for a forbidden transition, which
# would hide all other motion. Weight decay moves a mask, but true weights can be large too.
_MASK, _STILL_MASK = 1e7, 100


class Corrections(NamedTuple):
    """What keeps the spreads of different models comparable."""

    least_size: float = 1.0  # That a matrix counts as having, as a share of the usual size.
    sluggish: float = 0.05  # A leaf that moves less than this share of the others is discounted.
    straight: float = 0.9  # The cosine of the motion with the params at which no spread is left.
    pretrained: bool | None = None  # None: if the weights look it.


class Spread(NamedTuple):
    relative: jax.Array
    # Over at least the usual size of all leaves that move. Vectors often start at zero, where any
    # motion is large for their size.
    certain: jax.Array


class Reading(NamedTuple):
    spread: Spread
    if_pretrained: Spread
    looks_trained: jax.Array


@functools.partial(jax.jit, static_argnums=2)
def read(mean: optax.Params, params: optax.Params, corrections: Corrections) -> Reading:
    """The distance of the params from their average, over the size of the average.

    The size leaves out frozen leaves, and is not fooled by small initial weights. Motion from or
    to the origin is discounted: params that grow or shrink have no settled size to compare with.
    """
    least_size, sluggish, straight, pretrained = corrections
    params, mean = jax.lax.stop_gradient((params, mean))
    pairs = zip(jax.tree.leaves(params), jax.tree.leaves(mean), strict=True)
    inexact = [(param, behind) for param, behind in pairs if _trees.is_inexact(param)]
    sums = [(*_products(param, behind), _usual_size(behind)) for param, behind in inexact]
    gaps, sizes, overlaps, fourths, counts, usual = (
        jnp.array([s[i] for s in sums], jnp.float32) for i in range(6)
    )
    is_matrix = jnp.array([behind.ndim > 1 for _, behind in inexact], bool)
    both = jnp.sum(jnp.sqrt(gaps) * jnp.sqrt(sizes))
    known = (both > 0) & jnp.isfinite(both)
    gap, both = jnp.where(known, gaps.sum(), 1), jnp.where(known, both, 1)
    # `gap / both` is the relative motion of the leaves that move most.
    least_motion = jnp.maximum(sluggish * gap / both, _TINY)
    wandering = jnp.clip(2 * (1 - jnp.abs(overlaps.sum()) / both / straight), 0, 1)
    floors = least_size**2 * jnp.where(is_matrix, usual, 0)
    counted = jnp.minimum(jnp.maximum(sizes, floors), gaps / least_motion**2)

    def against(squared_size: jax.Array) -> jax.Array:
        ratio = jnp.minimum(gap / jnp.where(known, squared_size, 1), 1 / _TINY)
        return jnp.where(known, jnp.sqrt(ratio) * wandering, 0)

    size = counted.sum()
    spread = Spread(against(size), against(jnp.maximum(size, jnp.where(gaps > 0, usual, 0).sum())))
    voters = is_matrix & ((gaps > 0) | ~known)
    trained = _pretraining.trained_matrices(sizes, fourths, counts, voters)
    typical = _pretraining.typical_spread(gaps, sizes, usual, trained & known)
    strict = Spread(*(_pretraining.FACTOR * jnp.maximum(share, typical) for share in spread))
    return Reading(spread, strict, trained.any() if pretrained is None else jnp.array(pretrained))


def _usual_size(leaf: jax.Array) -> float:
    """As a squared norm."""
    return leaf.size * _trees.usual_element(leaf) ** 2


def _products(param: Any, mean: jax.Array) -> list[jax.Array]:
    param, mean = _trees.widened(param), _trees.widened(mean)
    size = abs(mean)
    mask = (size >= _MASK) | (param == mean) & (size >= _STILL_MASK)
    gap, mean = jnp.where(mask, 0, param - mean), jnp.where(mask, 0, mean)
    pairs = (gap, gap), (mean, mean), (gap, mean)
    terms = [(a * b.conj()).real.astype(jnp.float32) for a, b in pairs]
    # Zeros are not counted, or a sparse matrix would seem to have heavy tails.
    return _reductions.totals([*terms, terms[1] ** 2, (mean != 0).astype(jnp.float32)])
