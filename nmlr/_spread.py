"""How far the params stray from their running average."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from nmlr import _reductions, _trees

_TINY = 1e-12  # Keeps ratios of squares within float32.
# From these sizes an element is taken for a mask, such as -1e9 for a forbidden transition, which
# would hide all other motion. Weight decay moves a mask, but true weights can be large too.
_MASK, _STILL_MASK = 1e7, 100
# Vectors may outpace the matrices by this factor. Any more is the leap of one that began at zero.
_VECTORS_LEAD = 4
MATRIX = 256  # In elements. A smaller one may be the biases of attention heads.


class Corrections(NamedTuple):
    """What keeps the spreads of different models comparable."""

    least_size: Any = 1.0  # That a matrix counts as having, as a share of the usual size.
    sluggish: float = 0.05  # A leaf that moves less than this share of the others is discounted.
    straight: float = 0.9  # The cosine of the motion with the params at which no spread is left.
    pretrained: bool | None = None  # None: if the weights look it.
    heed_normalisation: bool = True
    heed_matrices: bool = True


class Spread(NamedTuple):
    relative: jax.Array
    # Over at least the usual size of all leaves that move. Vectors often start at zero, where any
    # motion is large for their size.
    certain: jax.Array
    # As `certain`, but with straight motion in full, as a blow-up is straight; 1 if unknown.
    undiscounted: jax.Array

    def times(self, factor: Any) -> Self:
        return type(self)(*(factor * share for share in self))

    def at_least(self, floor: Any) -> Self:
        return type(self)(*(jnp.maximum(share, floor) for share in self))


class Motion:
    """Sums over the params and their average. Arrays have an entry for each floating-point leaf."""

    def __init__(self, mean: optax.Params, params: optax.Params, sampled: Any) -> None:
        params, mean = jax.lax.stop_gradient((params, mean))
        pairs = zip(jax.tree.leaves(params), jax.tree.leaves(mean), strict=True)
        inexact = [(param, behind) for param, behind in pairs if _trees.is_inexact(param)]
        sums = _trees.tabulate(_products, inexact) if inexact else jnp.zeros((0, 5), jnp.float32)
        self.gaps, self.sizes, self.overlaps, self.fourths, self.counts = sums.T
        self.usual = jnp.array([_usual_size(behind) for _, behind in inexact], jnp.float32)
        self.shapes = [behind.shape for _, behind in inexact]
        self.elements = jnp.array([float(behind.size) for _, behind in inexact], jnp.float32)
        self.is_matrix = jnp.array([len(shape) > 1 for shape in self.shapes], bool)
        paced = self.gaps, jnp.sqrt(self.gaps) * jnp.sqrt(self.sizes)
        in_matrices = (jnp.where(self.is_matrix, each, 0) for each in paced)
        size, overlap, self.gap, gap_by_size, *of_matrices = _reductions.each_sum(
            self.sizes, self.overlaps, *paced, *in_matrices
        )
        self.known = (gap_by_size > 0) & jnp.isfinite(gap_by_size)
        overlap = jnp.where(self.known, jnp.abs(overlap), 0)
        self.cosine = overlap / jnp.where(self.known, gap_by_size, 1)
        self.measured = self.known & sampled  # Until the average is sampled, there is no spread.
        # Params that have all blown up to the size of a mask have no gap either.
        self.at_rest = sampled & (self.gap == 0) & (size > 0)
        most = _VECTORS_LEAD * self._pace(*of_matrices)
        self.pace = jnp.minimum(self._pace(self.gap, gap_by_size), most)

    def spread(self, corrections: Corrections) -> Spread:
        """The distance of the params from their average, over the size of the average.

        The size leaves out frozen leaves, and is not fooled by small initial weights.
        """
        gap = jnp.where(self.known, self.gap, 1)
        least_motion = jnp.maximum(corrections.sluggish * self.pace, _TINY)
        wandering = self._wandering(corrections)

        def against(squared_size: jax.Array) -> jax.Array:
            ratio = jnp.minimum(gap / jnp.where(self.known, squared_size, 1), 1 / _TINY)
            return jnp.where(self.measured, jnp.sqrt(ratio), 0)

        floors = corrections.least_size**2 * jnp.where(self.is_matrix, self.usual, 0)
        size, usual = _reductions.each_sum(
            jnp.minimum(jnp.maximum(self.sizes, floors), self.gaps / least_motion**2),
            jnp.where(self.gaps > 0, self.usual, 0),
        )
        surely = against(jnp.maximum(size, usual))
        in_full = jnp.where(self.measured | self.at_rest, surely, 1)
        return Spread(against(size) * wandering, surely * wandering, in_full)

    def by_matrix(self, corrections: Corrections) -> jax.Array:
        """The spread of a typical matrix, over its true size.

        The pooled spread misses the motion of matrices that are small by design, as in a sine
        network, or that stand beside large ones.
        """
        matrices = self.is_matrix & (self.counts >= MATRIX) & (self.gaps > 0)
        return self.typical(matrices & corrections.heed_matrices) * self._wandering(corrections)

    def _pace(self, gap: jax.Array, gap_by_size: jax.Array) -> jax.Array:
        """From sums over leaves: the relative motion of those that move most; vast if none does."""
        moves = self.known & (gap_by_size > 0)
        return jnp.where(moves, gap / jnp.where(moves, gap_by_size, 1), 1 / _TINY)

    def _wandering(self, corrections: Corrections) -> jax.Array:
        """Discounts motion from or to the origin: params that grow or shrink have no set size."""
        return jnp.clip(2 * (1 - self.cosine / corrections.straight), 0, 1)

    def typical(self, among: jax.Array, least_size: float = 0.0) -> jax.Array:
        """The geometric mean of these leaves' own spreads, or 0."""
        among &= self.measured
        sizes = jnp.maximum(self.sizes, jnp.maximum(least_size**2 * self.usual, _TINY**2))
        logs = jnp.log(jnp.where(among, self.gaps, 1)) - jnp.log(jnp.where(among, sizes, 1))
        total, count = _reductions.each_sum(logs, among.astype(logs.dtype))
        return jnp.where(count > 0, jnp.exp(total / jnp.maximum(count, 1) / 2), 0)


def _usual_size(leaf: jax.Array) -> float:
    """As a squared norm."""
    return leaf.size * _trees.usual_element(leaf) ** 2


@jax.jit
def _products(param: Any, mean: jax.Array) -> list[jax.Array]:
    param, mean = _trees.widened(param), _trees.widened(mean)
    size = abs(mean)
    mask = (size >= _MASK) | (param == mean) & (size >= _STILL_MASK)
    gap, mean = jnp.where(mask, 0, param - mean), jnp.where(mask, 0, mean)
    pairs = (gap, gap), (mean, mean), (gap, mean)
    terms = [(a * b.conj()).real.astype(jnp.float32) for a, b in pairs]
    # Zeros are not counted, or a sparse matrix would seem to have heavy tails.
    return _reductions.totals([*terms, terms[1] ** 2, (mean != 0).astype(jnp.float32)])
