"""Tells weights that were trained before: by their tails if for long, else by their rows."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nmlr import _reductions, _trees
from nmlr._spread import MATRIX, Motion

# On the spread: what pretrained weights know is lost at a far smaller one than suits fresh weights.
FACTOR = 8.0
# Below this many elements, a model knows little that the run cannot teach it again.
LARGE = 500_000
WARM_FACTOR = 1.5  # For such a model, and for one that was trained too briefly to have heavy tails.
_VOTER = 1024  # Fewer elements say too little about a matrix's tails.
LEAST_SIZE = 0.25  # Of the usual size. A smaller matrix may be an adapter that grows from zero.
_ENDS = 4  # Matrices at either end of the tree whose rows are read. All would slow compilation.
_DEVIATIONS, _FEWEST_ROWS = 6, 8  # With fewer rows, so many deviations come by chance too often.


def trained_matrices(motion: Motion, candidates: jax.Array) -> jax.Array:
    """Those with clearly heavier tails than a normal sample, if they are most, and two at least.

    Training gives matrices such tails, and the usual initialisers do not.
    """
    voters = candidates & (motion.counts >= _VOTER)
    squares = jnp.where(voters, jnp.maximum(motion.sizes, 1e-12), 1)
    counts = jnp.maximum(motion.counts, 1)
    kurtosis, standard_error = motion.fourths / squares * (counts / squares), jnp.sqrt(24 / counts)
    # An identity matrix with a little noise has a kurtosis of about its side.
    heavy = voters & (kurtosis > 3.05 + 5 * standard_error) & (kurtosis < jnp.sqrt(counts) / 4)
    votes, in_all = _reductions.each_sum(heavy, voters)
    return heavy & (votes >= 2) & (2 * votes > in_all)


def looks_warm(params: Any, motion: Motion, gains: jax.Array) -> jax.Array:
    """Whether two matrices or more have rows or columns that differ in size beyond chance.

    A few hundred steps do that, most of all to a network's first and last layers. So do some
    initialisers, but those nearly always leave a leaf of zeros or of unit `gains`.
    """
    untouched = gains | (motion.counts == 0) & (motion.elements > 1)
    matrices = [
        leaf
        for leaf in jax.tree.leaves(jax.lax.stop_gradient(params))
        if _trees.is_inexact(leaf) and leaf.ndim > 1 and leaf.size >= MATRIX
    ]
    del matrices[_ENDS:-_ENDS]
    uneven = jnp.array([_is_uneven(matrix) for matrix in matrices], bool)
    return (jnp.count_nonzero(uneven) >= 2) & ~untouched.any()


@jax.jit
def _is_uneven(matrix: jax.Array) -> jax.Array:
    last = matrix.ndim - 1
    # To sum the columns of a sharded leaf gathers a row from each device.
    columns = _reductions.is_small(matrix) and _sizes_vary(matrix, range(last))
    return _sizes_vary(matrix, [last]) | columns


def _sizes_vary(matrix: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Whether the sums of the squares over `axes` vary more than independent elements make them."""
    squares = abs(_trees.widened(matrix)) ** 2
    sizes, fourths = _reductions.sums([squares, squares**2], axes)
    if sizes.size < _FEWEST_ROWS:
        return jnp.array(False)
    size, fourth = _reductions.each_sum(sizes, fourths)
    even = size**2 / matrix.size
    # Without the floor, a matrix of signs would be uneven by rounding.
    by_chance = jnp.maximum(fourth - even, even / 2)
    freedom = sizes.size - 1  # Of the chi-square that independent elements would give.
    most = (freedom + _DEVIATIONS * math.sqrt(2 * freedom)) / sizes.size
    return jnp.sum((sizes - size / sizes.size) ** 2) > most * by_chance
