"""Decisions of `auto`'s rule, from scripted values."""

import functools

import jax
import jax.numpy as jnp

from nmlr._spread import Spread
from nmlr._state import Traits
from nmlr.rules.auto import _rule
from nmlr.rules.auto_design import Design


def opened(first, **fields):
    """The rule's state after its first value, with these fields changed."""
    state = _rule(Design(), None, False).init(jnp.float32(first))
    return state._replace(**{name: jnp.asarray(field) for name, field in fields.items()})


@functools.partial(jax.jit, static_argnames=("total_steps", "has_statistics"))
def decide(
    state,
    value,
    best,
    spread,
    step,
    total_steps,
    has_statistics=False,
    certain=None,
    by_matrix=0.0,
    **found,
):
    """The next state, the decision and the factor on the scale."""
    rule = _rule(Design(), total_steps, has_statistics)
    certain = spread if certain is None else certain
    spread, traits = Spread(spread, certain, certain), Traits(*jnp.zeros(5, bool))._replace(**found)
    return rule.decide(state, value, best, 1.0, step, spread, by_matrix, traits)[:3]


def verdict(values, spread, step, total_steps, searching, **circumstances):
    """The decision and the factor on the scale, for the baseline, the best and the new value."""
    baseline, best, value = jnp.float32(values)
    state = opened(baseline, searching=searching, previous_heldout=best)
    return decide(state, value, best, spread, step, total_steps, **circumstances)[1:]
