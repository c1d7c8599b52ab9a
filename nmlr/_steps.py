"""The updates that leave the controller: scaled and guarded, or leading back to the best."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nmlr import _trees

# `params + (best - params)` rounds; emitting the difference a second time lands exactly.
REVERT_STEPS = 2


def _map_trained(change: Callable[..., jax.Array], updates: optax.Updates, *params: Any) -> Any:
    def change_leaf(update: Any, *leaves: Any) -> Any:
        trained = update is not None and _trees.is_inexact(leaves[0])
        return change(update, *leaves) if trained else update

    return jax.tree.map(change_leaf, updates, *params, is_leaf=lambda node: node is None)


def scaled(updates: optax.Updates, params: optax.Params, scale: jax.Array) -> optax.Updates:
    """`scale * updates` in the params' dtypes, with zeros where there would be no way back.

    No update repairs a NaN, and beyond half the dtype's range `best - params` can overflow.
    """

    def scale_leaf(update: jax.Array, param: jax.Array) -> jax.Array:
        dtype, update = jax.typeof(param).dtype, _trees.widened(update)
        update = (update * scale.astype(update.dtype)).astype(dtype)
        return jnp.where(jnp.abs(param + update) <= jnp.finfo(dtype).max / 2, update, 0)

    return _map_trained(scale_leaf, updates, params)


def way_back(updates: optax.Updates, params: optax.Params, best: optax.Params) -> optax.Updates:
    """In the place of `updates`, those that lead to `best`; zero where there is no finite way."""
    return _map_trained(
        lambda _, now, then: jnp.where(jnp.isfinite(then - now), then - now, 0), updates, params, best
    )


def descent(grads: optax.Updates, updates: optax.Updates) -> jax.Array:
    """`-<grads, updates>`, which for SGD is the rate times `|g|^2`."""
    terms = _map_trained(
        lambda update, grad: jnp.sum(_trees.widened(update) * _trees.widened(grad)).real.astype(float),
        updates,
        grads,
    )
    return -sum(jax.tree.leaves(terms))
