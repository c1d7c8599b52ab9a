"""Branches and values on which all replicas and `vmap` lanes agree."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import multihost_utils

from nmlr import _trees


@jax.custom_batching.custom_vmap
def _in_any_lane(condition: jax.Array) -> jax.Array:
    return condition


@_in_any_lane.def_vmap
def _reduce_lanes(size: int, batched: Any, condition: jax.Array) -> tuple[jax.Array, bool]:
    return _in_any_lane(jnp.any(condition)), False


@jax.custom_batching.custom_vmap
def _in_this_lane(condition: jax.Array) -> jax.Array:
    """For use where `_in_any_lane` holds: a constant without `vmap`, so XLA drops the select."""
    return jnp.array(True)


@_in_this_lane.def_vmap
def _keep_lanes(size: int, batched: Any, condition: jax.Array) -> tuple[jax.Array, bool]:
    return condition, True


@jax.custom_batching.custom_vmap
def _or_in_lanes(condition: jax.Array) -> jax.Array:
    return condition


@_or_in_lanes.def_vmap
def _always(size: int, batched: Any, condition: jax.Array) -> tuple[jax.Array, bool]:
    return jnp.array(True), False


def when[T](condition: jax.Array, new: Callable[[], T], old: T) -> T:
    """`new()` if `condition`, else `old`, without running `new` in vain, even under `vmap`."""
    if is_known(condition):
        return new() if condition else old
    return _branch(
        _in_any_lane(condition), lambda: _trees.select(_in_this_lane(condition), new(), old), old
    )


def shortcut[T](needed: jax.Array, new: Callable[[], T], old: T) -> T:
    """`new()` if `needed`, else `old`; but always `new()` under `vmap`, to choose for each lane.

    A branch around the lanes' own choices would make XLA copy what they choose between.
    """
    if is_known(needed):
        return new() if needed else old
    return _branch(_or_in_lanes(needed), new, old)


def is_known(condition: jax.Array) -> bool:
    """Whether Python can branch on it; an eager branch in JAX is compiled at every call."""
    return not isinstance(condition, jax.core.Tracer)


def _branch[T](condition: jax.Array, new: Callable[[], T], old: T) -> T:
    if not jax.tree.leaves(old):
        return old
    # XLA copies `old` unless the no-op is the first branch, and on a GPU it swaps those of `cond`.
    return jax.lax.switch(condition.astype(jnp.int32), [lambda: old, new])


def mean[T](value: T, axis_name: Hashable | None) -> T:
    """The mean over replicas; a NaN on one is a NaN on all."""
    return value if axis_name in (None, ()) else jax.lax.pmean(value, axis_name)


def anywhere(condition: jax.Array, axis_name: Hashable | None) -> jax.Array:
    return mean(condition.astype(jnp.float32), axis_name) > 0


def mean_over_hosts(value: Any) -> Any:
    """Averages a value that each process has worked out for itself; leaves any other alone."""
    if isinstance(value, jax.core.Tracer) or jax.process_count() == 1:
        return value
    local = getattr(value, "is_fully_addressable", True)
    return multihost_utils.process_allgather(value).mean(0) if local else value


def require_axis_name(axis_name: Hashable | None) -> None:
    # Both `pmap` and `shard_map` make their axes manual.
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if axis_name is None and axes:
        raise ValueError(
            f"`axis_name` must be given under pmap or shard_map (mapped axes: {axes}), got None: "
            "replicas would take different decisions. Pass the name of the mapped axis, or "
            "`axis_name=()` if each device trains a model of its own."
        )
