"""Finds the controller's state inside a chain's or a framework's state."""

from typing import Any

import jax
import optax

from nmlr import _trees
from nmlr._state import ControllerState


def locate(tree: Any) -> ControllerState:
    found = _trees.find(tree, ControllerState)
    if len(found) != 1:
        raise ValueError(
            f"`state` must hold exactly one nmlr state, got a {type(tree).__name__} with "
            f"{len(found)}. Pass the optimizer state, or the part of it that is meant."
        )
    return found[0]


def is_misplaced(tree: Any) -> bool:
    """Whether a wrapper sits outside nmlr that hides steps from it or outlives its reverts."""
    wrappers = _trees.find(tree, (optax.MultiStepsState, optax.ApplyIfFiniteState))
    return bool(_trees.find(wrappers, ControllerState))


def upstream(tree: Any) -> list[Any]:
    """The states of the links that come before nmlr in its chains."""
    before: list[Any] = []
    if isinstance(tree, ControllerState):
        return before
    children, _ = jax.tree.flatten(tree, is_leaf=lambda node: node is not tree)
    for index, child in enumerate(children):
        if _trees.find(child, ControllerState):
            before = upstream(child)
            # NumPyro keeps (step, (params, state)); a link's state is a tuple too.
            if type(tree) is tuple:
                before += [link for link in children[:index] if isinstance(link, tuple)]
    return before


def unboxed(state: ControllerState, rule_template: Any) -> ControllerState:
    """`state` with plain arrays where the controller computes; NNX boxes every leaf."""

    def bare(box: Any) -> Any:
        return next(iter(jax.tree.leaves(box)), None)

    average = state.average
    return state._replace(
        num_updates=bare(state.num_updates),
        rule_state=_trees.like(rule_template, state.rule_state),
        warmup_end=bare(state.warmup_end),
        average=average and average._replace(num_samples=bare(average.num_samples)),
    )
