"""Reductions that store none of their terms.

On a CPU, XLA fuses a reduction with the code that makes its terms only if it has several operands,
all of them used. Otherwise the terms take scratch memory in every step, and slow compilation.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp


def is_small(leaf: Any) -> bool:
    """Whether a kernel of its own would cost more than the arithmetic on it."""
    return jnp.size(leaf) <= 2**16


def is_tiny(leaf: Any) -> bool:
    """Whether a copy of it costs less than the buffers that a fused reduction adds to each step."""
    return jnp.size(leaf) <= 2**12


def any_element(mask: jax.Array) -> jax.Array:
    if is_tiny(mask):
        return mask.any()
    some, none = jax.lax.reduce(
        (mask, ~mask), (False, True), lambda a, b: (a[0] | b[0], a[1] & b[1]), range(mask.ndim)
    )
    return some & ~none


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
