"""The updates that leave the controller: scaled and guarded, or leading back to the best."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nmlr import _reductions, _trees

# `params + (best - params)` rounds; emitting the difference a second time lands exactly.
REVERT_STEPS = 2


def map_trained(
    change: Callable[..., jax.Array], updates: optax.Updates, *params: Any, **scalars: Any
) -> Any:
    """Give it a jitted `change`, which is traced once for each shape and not for each leaf."""

    def change_leaf(update: Any, *leaves: Any) -> Any:
        trained = update is not None and _trees.is_inexact(leaves[0])
        return change(update, *leaves, **scalars) if trained else update

    return jax.tree.map(change_leaf, updates, *params, is_leaf=lambda node: node is None)


def scaled(updates: optax.Updates, params: optax.Params, scale: jax.Array) -> optax.Updates:
    """`scale * updates`, in the params' dtypes."""
    return map_trained(_scale_leaf, updates, params, scale=scale)


@jax.jit
def _scale_leaf(update: jax.Array, param: jax.Array, scale: jax.Array) -> jax.Array:
    update = _trees.widened(update)
    return (update * scale.astype(update.dtype)).astype(param.dtype)


def redirected(
    updates: optax.Updates, params: optax.Params, anchor: optax.Params, push: Any, reverting: Any
) -> optax.Updates:
    """`anchor - params` if `reverting`, and else `updates + push * (params - anchor)`.

    A zero update is not pushed: it may freeze or prune.
    """
    multiple = jnp.where(reverting, -1.0, push)
    scalars = {"multiple": multiple, "active": multiple != 0, "onward": jnp.logical_not(reverting)}
    return map_trained(_redirect_leaf, updates, params, anchor, **scalars)


@jax.jit
def _redirect_leaf(
    update: jax.Array, param: jax.Array, behind: jax.Array, multiple: Any, active: Any, onward: Any
) -> jax.Array:
    lead = _trees.widened(param) - _trees.widened(behind)
    # A select on `lead` would slow Adam's step. `guarded` clears the NaN of an infinite lead.
    shift = jnp.where(onward & (update == 0), 0, multiple.astype(lead.dtype)) * lead
    further = jnp.where(onward & (update != 0), update, 0) + shift.astype(update.dtype)
    # A CPU turns one select on a scalar into a branch, and so skips the read of `anchor` on most
    # steps. Give it a second, and it may choose the wrong one.
    return jnp.where(active, further, update)


def guarded(updates: optax.Updates, params: optax.Params, reverting: jax.Array) -> optax.Updates:
    """`updates`, with zeros where there would be no way back.

    No update repairs a NaN, and beyond half the dtype's range `best - params` can overflow.
    """
    return map_trained(_guard_leaf, updates, params, reverting=reverting)


@jax.jit
def _guard_leaf(update: jax.Array, param: jax.Array, reverting: jax.Array) -> jax.Array:
    largest = _trees.widened(jnp.finfo(update.dtype).max)
    limit = jnp.where(reverting, largest, largest / 2)
    return jnp.where(abs(_trees.widened(param) + _trees.widened(update)) <= limit, update, 0)


def descent(grads: optax.Updates, updates: optax.Updates) -> jax.Array:
    """`-<grads, updates>`, which for SGD is the rate times `|g|^2`."""
    return -jnp.asarray(sum(jax.tree.leaves(map_trained(_product, updates, grads))))


@jax.jit
def _product(update: jax.Array, grad: jax.Array) -> jax.Array:
    return _reductions.total((_trees.widened(update) * _trees.widened(grad)).real).astype(float)
