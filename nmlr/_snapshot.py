"""Saves the best checkpoint, on the device or the host, and reads it back."""

from typing import Any, NoReturn

import jax
import optax

from nmlr import _devices, _inner, _trees
from nmlr._options import Options
from nmlr._state import Model, Snapshot


def contents(options: Options, model: Model, inner_state: optax.OptState) -> Snapshot:
    leaves = jax.tree.leaves(inner_state) if options.snapshot == "full" else ()
    return Snapshot(model, tuple(leaves))


def stored(options: Options, snapshot: Any) -> Any:
    """A copy, in the memory where snapshots live."""
    return _moved(snapshot, jax.memory.Space.Host) if options.offload else _trees.copy(snapshot)


def saved(
    options: Options, old: Snapshot, new: Snapshot, model: jax.Array, inner_state: jax.Array
) -> Snapshot:
    """`old`, with the `model` and the `inner_state` of `new` as asked."""

    def part(wanted: jax.Array, now: Any, before: Any) -> Any:
        if options.offload:  # Host arrays take no part in arithmetic, and `when` may select.
            return _devices.shortcut(_outside_vmap(wanted), lambda: stored(options, now), before)
        return _devices.when(wanted, lambda: stored(options, now), before)

    new = _trees.like(old, new)
    return Snapshot(
        part(model, new.best_model, old.best_model),
        part(inner_state, new.inner_leaves, old.inner_leaves),
    )


def retyped(options: Options, snapshot: Snapshot, model: Model, inner_state: Any) -> Snapshot:
    """`snapshot` in the live dtypes: an inner state may widen its own at its first update."""
    return _trees.like(snapshot, _trees.cast_like(contents(options, model, inner_state), snapshot))


@jax.custom_batching.custom_vmap
def _outside_vmap(condition: jax.Array) -> jax.Array:
    return condition


@_outside_vmap.def_vmap
def _refuse_lanes(size: int, batched: Any, condition: jax.Array) -> NoReturn:
    raise ValueError(
        "`offload` must be False under vmap, got True: lanes cannot choose between arrays in host "
        'memory. `snapshot="params"` saves memory there.'
    )


def fetch(tree: Any) -> Any:
    """Brings offloaded leaves to the device."""
    return _moved(tree, jax.memory.Space.Device)


def _moved(tree: Any, space: Any) -> Any:
    def move(leaf: Any) -> Any:
        if jax.typeof(leaf).memory_space == space:
            return leaf
        return jax.device_put(_trees.copy(leaf) if space == jax.memory.Space.Host else leaf, space)

    return jax.tree.map(move, tree)


def restored(live: Any, kept: Any) -> Any:
    """A copy of `kept` in the place of `live`, except that random streams go on."""
    kept = _trees.copy(_trees.cast_like(live, fetch(kept)))
    return jax.tree.map(lambda now, then: now if _trees.is_key(now) else then, live, kept)


def restored_inner_state(
    options: Options, inner: optax.GradientTransformation, live: Any, snapshot: Snapshot
) -> optax.OptState:
    if options.snapshot == "full":
        return restored(live, snapshot.inner_leaves)
    return restored(live, _inner.restarted(inner, live, fetch(snapshot.best_model[0])))
