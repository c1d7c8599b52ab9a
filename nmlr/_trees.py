"""Operations on pytrees."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nmlr import _reductions


def is_inexact(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jnp.inexact)


def is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)


def widened(leaf: Any) -> jax.Array:
    """`leaf` in at least single precision."""
    leaf = jnp.asarray(leaf)
    return leaf.astype(jnp.float32) if leaf.dtype.itemsize < 4 else leaf


def usual_element(leaf: jax.Array) -> float:
    """For a matrix, He's initial size in a square one with as many elements; otherwise 1."""
    return (2 / max(1, leaf.size) ** 0.5) ** 0.5 if leaf.ndim > 1 else 1


def copy(tree: Any) -> Any:
    """A copy that shares no buffer with `tree` and has no weak types."""

    def copy_leaf(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jnp.zeros_like(leaf)
        return jnp.array(leaf, dtype=jax.typeof(leaf).dtype, copy=True)

    return jax.tree.map(copy_leaf, tree)


def like(template: Any, tree: Any) -> Any:
    """The leaves of `tree` in the containers of `template`; frameworks box and unbox leaves."""
    return jax.tree.unflatten(jax.tree.structure(template), jax.tree.leaves(tree))


def cast_like(template: Any, tree: Any) -> Any:
    """The leaves of `tree` in the containers and dtypes of `template`."""

    def cast(model: Any, leaf: Any) -> Any:
        dtype = jax.typeof(model).dtype
        return leaf if getattr(leaf, "dtype", None) == dtype else jnp.asarray(leaf, dtype)

    return jax.tree.map(cast, template, like(template, tree))


def select(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def computed_once[T](tree: T) -> T:
    """XLA would copy the code for these scalars into the kernel of each one that follows from them.

    Leaf by leaf, since one barrier would make them all vary over the same mapped axes.
    """
    return jax.tree.map(jax.lax.optimization_barrier, tree)


def shapes(tree: Any) -> list[tuple[int, ...]]:
    return [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]


def tabulate(measure: Callable[..., list[jax.Array]], rows: list[tuple[Any, ...]]) -> jax.Array:
    """The scalars of `measure(*row)`, as a table with a line for each row of leaves.

    Tiny leaves of one type are stacked and measured together. A kernel for each would add to the
    compile time, and its buffers to every step.
    """
    groups: dict[Any, list[int]] = {}
    for index, row in enumerate(rows):
        kind = tuple(map(jax.typeof, row)) if _reductions.is_tiny(row[0]) else index
        groups.setdefault(kind, []).append(index)

    def lines(group: list[int]) -> jax.Array:
        if len(group) == 1:
            return jnp.stack(measure(*rows[group[0]]))[None]
        stacks = map(jnp.stack, zip(*(rows[index] for index in group), strict=True))
        return jnp.stack(jax.vmap(measure)(*stacks), axis=1)

    order = [index for group in groups.values() for index in group]
    places = sorted(range(len(rows)), key=order.__getitem__)
    return computed_once(jnp.concatenate([*map(lines, groups.values())])[jnp.array(places)])


def masks(test: Callable[..., jax.Array], *trees: Any) -> list[jax.Array]:
    """Where `test` holds in the floating-point leaves; those of one shape share a mask."""
    rows = zip(*map(jax.tree.leaves, trees), strict=True)
    return _reductions.merged([test(*row) for row in rows if is_inexact(row[0])])


def any_leaf(test: Callable[..., jax.Array], *trees: Any) -> jax.Array:
    return _reductions.any_element(masks(test, *trees))


def find(tree: Any, kinds: Any) -> list[Any]:
    """The outermost nodes of the given types."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]


def replace(tree: Any, kinds: Any, change: Callable[[Any], Any]) -> Any:
    """`tree`, with `change` applied to the nodes that `find` returns."""
    return jax.tree.map(
        lambda node: change(node) if isinstance(node, kinds) else node,
        tree,
        is_leaf=lambda node: isinstance(node, kinds),
    )
