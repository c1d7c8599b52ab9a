"""How far the params stray from their running average."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from nmlr import _kinds, _pretraining, _reductions, _trees
from nmlr._state import ADAPTED, NORMALISED, PRETRAINED, Ledger, flagged, has
from nmlr._trees import select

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
    heed_normalisation: bool = True


class Spread(NamedTuple):
    relative: jax.Array
    # Over at least the usual size of all leaves that move. Vectors often start at zero, where any
    # motion is large for their size.
    certain: jax.Array

    def times(self, factor: Any) -> Self:
        return self._replace(relative=factor * self.relative, certain=factor * self.certain)


class Reading(NamedTuple):
    spread: Spread
    if_normalised: Spread
    if_pretrained: Spread
    has_unit_gains: jax.Array
    looks_adapted: jax.Array
    looks_trained: jax.Array


@functools.partial(jax.jit, static_argnums=2)
def read(
    mean: optax.Params, params: optax.Params, corrections: Corrections, sampled: Any = True
) -> Reading:
    """The distance of the params from their average, over the size of the average.

    The size leaves out frozen leaves, and is not fooled by small initial weights. Motion from or
    to the origin is discounted: params that grow or shrink have no settled size to compare with.
    Until the average is `sampled`, there is no spread.
    """
    least_size, sluggish, straight, pretrained, heed_normalisation = corrections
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

    def against(squared_size: jax.Array) -> jax.Array:
        ratio = jnp.minimum(gap / jnp.where(known, squared_size, 1), 1 / _TINY)
        return jnp.where(known & sampled, jnp.sqrt(ratio) * wandering, 0)

    def with_least(share: Any) -> Spread:
        floors = share**2 * jnp.where(is_matrix, usual, 0)
        size = jnp.minimum(jnp.maximum(sizes, floors), gaps / least_motion**2).sum()
        moving = jnp.where(gaps > 0, usual, 0).sum()
        return Spread(against(size), against(jnp.maximum(size, moving)))

    spread = with_least(least_size)
    shapes = [behind.shape for _, behind in inexact]
    factor, smaller = _kinds.for_depth(shapes, gaps > 0)
    normalised = with_least(smaller * least_size).times(factor)
    gains = _kinds.unit_gains(shapes, sizes, fourths)

    voters = is_matrix & ((gaps > 0) | ~known)
    # Adapters are zero only until they move. From then, they must be most of what does.
    fresh_adapters = _kinds.has_fresh_adapters(shapes, counts == 0, gains)
    adapted = jnp.where(known & sampled, _kinds.mostly_thin(shapes, voters), fresh_adapters)
    trained = _pretraining.trained_matrices(sizes, fourths, counts, voters)
    typical = _pretraining.typical_spread(gaps, sizes, usual, trained & known & sampled)
    strict = Spread(*(jnp.maximum(share, typical) for share in spread)).times(_pretraining.FACTOR)
    looks_trained = trained.any() if pretrained is None else jnp.array(pretrained)
    adapted &= pretrained is not False
    return Reading(
        spread, normalised, strict, gains.any() & heed_normalisation, adapted, looks_trained
    )


def applicable(reading: Reading, ledger: Ledger) -> tuple[Ledger, Spread]:
    """The spread for this kind of model, which the first check finds and the ledger keeps.

    Any model comes to look trained and to lose its unit gains. Later checks tell only whether the
    trained or adapted part is the one that moves.
    """
    votes = reading.has_unit_gains, reading.looks_adapted, reading.looks_trained
    gains, adapted, trained = (vote > 0.5 for vote in votes)
    found = ledger.flags
    for flag, value in (NORMALISED, gains), (ADAPTED, adapted), (PRETRAINED, trained):
        found = flagged(found, flag, value)
    ledger = ledger._replace(flags=jnp.where(ledger.num_checks == 0, found, ledger.flags))
    spread = select(has(ledger, NORMALISED), reading.if_normalised, reading.spread)
    spread = select(has(ledger, PRETRAINED) & trained, reading.if_pretrained, spread)
    if_adapted = reading.spread.times(_kinds.ADAPTER_FACTOR)
    return ledger, select(has(ledger, ADAPTED) & adapted, if_adapted, spread)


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
