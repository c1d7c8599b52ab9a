"""Reductions that store none of their terms.

On a CPU, XLA fuses a reduction with the code that makes its terms only if it has several operands,
all of them used. Otherwise the terms take scratch memory in every step, and slow compilation.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

_UNSPLIT = 32  # XLA splits a plain reduction over any longer axis into several kernels.


def is_small(leaf: Any) -> bool:
    """Whether a kernel of its own would cost more than the arithmetic on it."""
    return jnp.size(leaf) <= 2**16


def is_tiny(leaf: Any) -> bool:
    """Whether a copy of it costs less than a reduction of its own."""
    return jnp.size(leaf) <= 2**12


def merged(masks: list[jax.Array]) -> list[jax.Array]:
    """The union of the masks of each type."""
    unions: dict[Any, jax.Array] = {}
    for mask in masks:
        kind = jax.typeof(mask)
        unions[kind] = unions[kind] | mask if kind in unions else mask
    return [*unions.values()]


def any_element(masks: list[jax.Array]) -> jax.Array:
    """Masks of one type share a reduction: each adds compile time, and buffers to every step."""
    return functools.reduce(jnp.logical_or, map(_any, merged(masks)), jnp.array(False))


def _any(mask: jax.Array) -> jax.Array:
    if max(mask.shape, default=0) <= _UNSPLIT:  # A second operand would only add buffers.
        return mask.any()
    some, none = jax.lax.reduce(
        (mask, ~mask), (False, True), lambda a, b: (a[0] | b[0], a[1] & b[1]), range(mask.ndim)
    )
    return some & ~none


def each_sum(*terms: jax.Array) -> jax.Array:
    """`totals` for short arrays. It copies them, but adds fewer buffers to every step."""
    return jnp.stack(terms).sum(range(1, terms[0].ndim + 1))


def sums(terms: list[jax.Array], axes: Sequence[int]) -> list[jax.Array]:
    """Over `axes`, for each of `terms`, which are alike in shape and dtype."""
    zeros = [jnp.zeros((), terms[0].dtype)] * len(terms)
    return jax.lax.reduce(terms, zeros, functools.partial(jax.tree.map, jnp.add), axes)


def totals(terms: list[jax.Array]) -> list[jax.Array]:
    """`sums` over all axes."""
    first = terms[0]
    # It adds in sequence, so a large leaf goes row by row, lest rounding swallow the later terms.
    axes = range(first.ndim) if is_small(first) else [first.ndim - 1]
    return [rows.sum() for rows in sums(terms, axes)]


def total(terms: jax.Array) -> jax.Array:
    above, below = totals([jnp.maximum(terms, 0), jnp.minimum(terms, 0)])
    return above + below
