"""Tells deep networks, transformers and adapters, which need lower rates. An entry is a leaf's."""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp

from nmlr._reductions import each_sum
from nmlr._spread import MATRIX

type Shapes = list[tuple[int, ...]]

ADAPTER_FACTOR = 2.0  # On the spread: adapters look new, but they move trained weights.
_THIN = 8  # An adapter's least long side over its rank. A block's wide layer has about 4.
_SHALLOW, _DEEP = 10, 30  # In matrices.
_LEAST_SIZE = 0.4
_ATTENTION = re.compile("attn|attention|qkv", re.IGNORECASE)
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # In snake case or camel case.
_QUERY, _KEY = {"q", "wq", "query", "queries"}, {"k", "wk", "key", "keys"}


def unit_gains(elements: jax.Array, squares: jax.Array, fourths: jax.Array) -> jax.Array:
    """The leaves of ones, as in a fresh normalisation layer. Signs aside, none else sums so."""
    return (squares == elements) & (fourths == elements) & (elements > 1)


def for_depth(shapes: Shapes, moving: jax.Array) -> tuple[jax.Array, jax.Array]:
    """In a normalised network, factors on the spread and on the least size of a matrix.

    The motions of the layers add up, and too much stalls the network for good while its loss still
    falls. Nor need its small weights grow.
    """
    rows = {shape for shape in shapes if len(shape) == 2 and shape[0] < shape[1]}
    # `scan` stacks layers along a first axis, which their matrices then share with their gains.
    stacks = {shape[0] for shape in shapes if len(shape) > 2 and (shape[0], shape[-1]) in rows}

    def matrices(shape: tuple[int, ...]) -> int:
        layers, shape = (shape[0], shape[1:]) if shape and shape[0] in stacks else (1, shape)
        return layers if len(shape) > 1 and math.prod(shape) >= MATRIX else 0

    count = jnp.where(
        moving, jnp.array([matrices(shape) for shape in shapes], jnp.float32), 0
    ).sum()
    factor = jnp.clip(count, _SHALLOW, _DEEP) / _SHALLOW
    return factor, jnp.maximum(1 / factor**2, _LEAST_SIZE)


def names_attention(params: Any) -> bool:
    """By the paths of the matrices, since their shapes are also those of plain dense layers."""
    leaves = jax.tree.leaves_with_path(params)
    paths = " ".join(jax.tree_util.keystr(path) for path, leaf in leaves if jnp.ndim(leaf) > 1)
    words = {word.lower() for word in _WORD.findall(paths)}
    return bool(_ATTENTION.search(paths) or (words & _QUERY and words & _KEY))


def has_fresh_adapters(shapes: Shapes, zero: jax.Array, gains: jax.Array) -> jax.Array:
    """Whether two thin matrices or more are zero, beside as many drawn ones of their rank."""
    ranks, found = [_rank(shape) for shape in shapes], jnp.array(False)
    for rank in sorted({rank for rank in ranks if rank and ranks.count(rank) >= 4}):
        alike = jnp.array([each == rank for each in ranks])
        zeros, drawn = each_sum(alike & zero, alike & ~zero & ~gains)
        found |= (zeros >= 2) & (zeros <= drawn)
    return found


def mostly_thin(shapes: Shapes, matrices: jax.Array) -> jax.Array:
    thin = matrices & jnp.array([_rank(shape) > 0 for shape in shapes], bool)
    thin_ones, in_all = each_sum(thin, matrices)
    return 2 * thin_ones > in_all


def _rank(shape: tuple[int, ...]) -> int:
    """The short side of a thin matrix or of a stack of them, or else 0."""
    if len(shape) not in (2, 3):
        return 0
    short, long = sorted(shape[-2:])
    # A longer first axis is no stack: it is the input of a projection to attention heads.
    return short if 1 < short <= long / _THIN and math.prod(shape[:-2]) < long else 0
