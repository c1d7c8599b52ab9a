"""One decision of `auto`'s rule, from scripted values."""

import functools

import jax
import jax.numpy as jnp

from nmlr._spread import Spread
from nmlr._state import Traits
from nmlr.rules.auto import _rule
from nmlr.rules.auto_design import Design


@functools.partial(jax.jit, static_argnames=("total_steps", "searching"))
def verdict(values, spread, step, total_steps, searching, certain=None, by_matrix=0.0, **found):
    """The decision and the factor on the scale, for the baseline, the best and the new value."""
    rule, (baseline, best, value) = _rule(Design(), total_steps, False), jnp.array(values)
    state = rule.init(baseline)._replace(searching=jnp.array(searching), previous_heldout=best)
    certain = spread if certain is None else certain
    spread, traits = Spread(spread, certain, certain), Traits(*jnp.zeros(3, bool))._replace(**found)
    return rule.decide(state, value, best, 1.0, step, spread, by_matrix, traits)[1:3]
