"""Tests for NaN and inf in a model or an optimizer state."""

from typing import Any

import jax
import jax.numpy as jnp

from nmlr import _reductions, _trees


def digest(leaf: Any) -> jax.Array:
    """The leaf, or its sum if it is large: that is faster to test than each element."""
    return jnp.asarray(leaf) if _reductions.is_small(leaf) else jnp.sum(_trees.widened(leaf))


def nans(tree: Any) -> list[jax.Array]:
    return _trees.masks(_is_nan, tree)


def spoilt(tree: Any, sound: Any) -> list[jax.Array]:
    """Masks of what is non-finite, but finite in `sound`; some states hold inf by design."""
    return _trees.masks(_is_spoilt, tree, sound)


@jax.jit
def _is_nan(leaf: jax.Array) -> jax.Array:
    return jnp.isnan(digest(leaf))


@jax.jit
def _is_spoilt(now: jax.Array, then: jax.Array) -> jax.Array:
    return ~jnp.isfinite(digest(now)) & jnp.isfinite(digest(then))
