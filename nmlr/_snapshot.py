"""Takes the snapshot, reads it back, and steers the params to it."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from nmlr import _inner, _trees
from nmlr._options import Options
from nmlr._state import Snapshot

# `params + (best - params)` rounds; emitting the difference a second time lands exactly.
REVERT_STEPS = 2


def take(options: Options, params: optax.Params, model_state: Any, inner_state: Any) -> Snapshot:
    leaves = jax.tree.leaves(inner_state) if options.snapshot == "full" else ()
    return Snapshot(params, model_state, tuple(leaves))


def to_store(options: Options, snapshot: Snapshot) -> Snapshot:
    return _moved(snapshot, jax.memory.Space.Host) if options.offload else snapshot


def fetch(tree: Any) -> Any:
    """Brings offloaded leaves to the device."""
    return _moved(tree, jax.memory.Space.Device)


def _moved(tree: Any, space: Any) -> Any:
    return jax.tree.map(
        lambda leaf: leaf if jax.typeof(leaf).memory_space == space else jax.device_put(leaf, space),
        tree,
    )


def restored(live: Any, saved: Any) -> Any:
    """`saved` in the place of `live`, except that random streams go on."""
    saved = _trees.cast_like(live, fetch(saved))
    return jax.tree.map(lambda now, then: now if _trees.is_key(now) else then, live, saved)


def restored_inner_state(
    options: Options, inner: optax.GradientTransformation, live: Any, snapshot: Snapshot
) -> optax.OptState:
    if options.snapshot == "full":
        return restored(live, snapshot.inner_leaves)
    return restored(live, _inner.restarted(inner, live, fetch(snapshot.best_params)))


def way_back(params: optax.Params, best: optax.Params) -> optax.Updates:
    """The updates that lead to `best`, or zero where there is no finite way."""

    def difference(now: jax.Array, then: jax.Array) -> jax.Array:
        if not _trees.is_inexact(now):
            return jnp.zeros_like(now)
        return jnp.where(jnp.isfinite(then - now), then - now, 0)

    return jax.tree.map(difference, params, restored(params, best))


def scaled(updates: optax.Updates, params: optax.Params, scale: jax.Array) -> optax.Updates:
    """`scale * updates` in the params' dtypes, with zeros where there would be no way back.

    No update repairs a NaN, and beyond half the dtype's range `best - params` can overflow.
    """

    def scale_leaf(update: Any, param: Any) -> Any:
        if update is None or not _trees.is_inexact(param):
            return update
        dtype, update = jax.typeof(param).dtype, _trees.widened(update)
        update = (update * scale.astype(update.dtype)).astype(dtype)
        return jnp.where(jnp.abs(param + update) <= jnp.finfo(dtype).max / 2, update, 0)

    return jax.tree.map(scale_leaf, updates, params, is_leaf=lambda node: node is None)
