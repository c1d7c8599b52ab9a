"""The updates that leave the controller: scaled and guarded, or leading back to the best."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nmlr import _reductions, _trees

# `params + (best - params)` rounds; emitting the difference a second time lands exactly.
REVERT_STEPS = 2


def map_trained(change: Callable[..., jax.Array], updates: optax.Updates, *params: Any) -> Any:
    def change_leaf(update: Any, *leaves: Any) -> Any:
        trained = update is not None and _trees.is_inexact(leaves[0])
        return change(update, *leaves) if trained else update

    return jax.tree.map(change_leaf, updates, *params, is_leaf=lambda node: node is None)


def scaled(updates: optax.Updates, params: optax.Params, scale: jax.Array) -> optax.Updates:
    """`scale * updates`, in the params' dtypes."""

    def scale_leaf(update: jax.Array, param: jax.Array) -> jax.Array:
        update = _trees.widened(update)
        return (update * scale.astype(update.dtype)).astype(jax.typeof(param).dtype)

    return map_trained(scale_leaf, updates, params)


def pushed(
    updates: optax.Updates, params: optax.Params, anchor: optax.Params, push: jax.Array, alone: Any
) -> optax.Updates:
    """`updates + push * (params - anchor)`, but a zero update stays: it may freeze or prune.

    If `alone`, the updates count for nothing, and so a push of -1 leads to the anchor.
    """

    def push_leaf(update: jax.Array, param: jax.Array, behind: jax.Array) -> jax.Array:
        lead = _trees.widened(param) - _trees.widened(behind)
        multiple = jnp.where((update != 0) | alone, push.astype(lead.dtype), 0)
        further = jnp.where(alone, 0, update) + (multiple * lead).astype(update.dtype)
        # On most steps there is no push, and a select spares them the read of `anchor`.
        return jnp.where(push != 0, further, update)

    return map_trained(push_leaf, updates, params, anchor)


def way_back(updates: optax.Updates, params: optax.Params, best: optax.Params) -> optax.Updates:
    """In the place of `updates`, those that lead to `best`."""
    return map_trained(lambda _, now, then: then - now, updates, params, best)


def guarded(updates: optax.Updates, params: optax.Params, reverting: jax.Array) -> optax.Updates:
    """`updates`, with zeros where there would be no way back.

    No update repairs a NaN, and beyond half the dtype's range `best - params` can overflow.
    """

    def guard_leaf(update: jax.Array, param: jax.Array) -> jax.Array:
        largest = _trees.widened(jnp.finfo(update.dtype).max)
        limit = jnp.where(reverting, largest, largest / 2)
        return jnp.where(abs(_trees.widened(param) + _trees.widened(update)) <= limit, update, 0)

    return map_trained(guard_leaf, updates, params)


def descent(grads: optax.Updates, updates: optax.Updates) -> jax.Array:
    """`-<grads, updates>`, which for SGD is the rate times `|g|^2`."""

    def product(update: jax.Array, grad: jax.Array) -> jax.Array:
        return _reductions.total((_trees.widened(update) * _trees.widened(grad)).real).astype(float)

    return -jnp.asarray(sum(jax.tree.leaves(map_trained(product, updates, grads))))
