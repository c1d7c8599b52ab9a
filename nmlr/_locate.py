"""Finds the controller's state inside a chain's or a framework's state."""

from typing import Any

import jax
import optax

from nmlr import _trees
from nmlr._state import ControllerState, Ledger


def locate(tree: Any) -> ControllerState:
    found = _trees.find(tree, ControllerState)
    if len(found) != 1:
        raise ValueError(
            f"`state` must hold exactly one nmlr state, got a {type(tree).__name__} with "
            f"{len(found)}. Pass the optimizer state, or the part of it that is meant."
        )
    return found[0]


def unboxed_ledger(state: ControllerState) -> Ledger:
    return Ledger(*jax.tree.leaves(state.ledger))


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
    plain = state._replace(ledger=unboxed_ledger(state), rule_state=_trees.like(rule_template, state.rule_state))
    scalars = {
        name: next(iter(jax.tree.leaves(getattr(state, name))), None)
        for name in ("num_updates", "warmup_end", "envelope")
    }
    if state.average is not None:
        scalars["average"] = state.average._replace(
            num_samples=jax.tree.leaves(state.average.num_samples)[0]
        )
    return plain._replace(**scalars)
