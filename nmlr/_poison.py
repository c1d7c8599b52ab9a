"""Tests for NaN and inf in a model or an optimizer state."""

from typing import Any

import jax
import jax.numpy as jnp

from nmlr import _reductions, _trees


def digest(leaf: Any) -> jax.Array:
    """The leaf, or its sum if it is large: that is faster to test than each element."""
    return jnp.asarray(leaf) if _reductions.is_small(leaf) else jnp.sum(_trees.widened(leaf))


def has_nan(tree: Any) -> jax.Array:
    return _trees.any_leaf(lambda leaf: jnp.isnan(digest(leaf)), tree)


def has_spoilt(tree: Any, sound: Any) -> jax.Array:
    """Whether anything is non-finite that is finite in `sound`; some states hold inf by design."""
    return _trees.any_leaf(
        lambda now, then: ~jnp.isfinite(digest(now)) & jnp.isfinite(digest(then)), tree, sound
    )
