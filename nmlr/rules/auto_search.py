"""The first phase of `auto`: raises the rate until the params stray or the value suffers."""

from __future__ import annotations  # GPU images lag behind in Python.

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from nmlr._rule import Verdict, action, differs, exceeds
from nmlr.rules.auto_design import HISTORY, LARGEST_SCALE, Check, Design, room
from nmlr.rules.auto_pacing import ends_first_trial, has_long_trials, is_brief
from nmlr.rules.auto_setbacks import STILL
from nmlr.rules.nonmonotone import open_window

if TYPE_CHECKING:
    from nmlr.rules.auto import AutoState

_LEARNING = 0.03  # A gain on the baseline that shows that training has begun.
_LEAP, _STRIDE = 16.0, 4.0  # The largest factors: while the value is idle, and after.
_JUMP = 1e6  # The largest factor after the first trial of a brief run.
_JUMP_GAIN = 0.25  # The gain on the baseline, as a share of it, at which a jump aims.
_JUMP_BUDGET = 50  # Longer runs aim lower in proportion, since they have time to climb the rest.


def search(design: Design, state: AutoState, check: Check) -> Verdict:
    value, previous, _, best, baseline = check.values
    mark, spread, scale = check.mark, check.spread, check.scale
    record_scale = jnp.where(value < mark, scale, state.record_scale)
    gain = baseline - jnp.minimum(best, value)
    learning = gain > _LEARNING * jnp.abs(baseline)
    idle = ~learning & ~differs(value, previous)
    failed = exceeds(value, mark)
    # A failure before any learning may be a fluke or too high a start: try once more.
    ends = failed & (record_scale > 0) & (learning | state.failed_once)
    in_time = check.before(design.search_until)
    strayed = learning & (spread.relative > design.search_spread)
    if design.heed_small_gains:
        # A loss that is mostly noise or a constant never gains `_LEARNING`. But while the gains
        # keep pace with the rate, the params may only be growing into their size.
        slowing = best - value <= (baseline - best) / 2
        strayed |= slowing & (spread.certain > design.search_spread)
    ends |= strayed | ~in_time
    # Even if the value fell: the harm of straying shows only later.
    undone = failed | (strayed & in_time & (mark == best) & design.undo_straying)
    if design.restart and has_long_trials(check.total_steps):
        undone |= _is_futile(check) & ~ends

    headroom = room(design.search_spread, spread.relative)
    stride = jnp.clip(headroom / 4, 2, jnp.where(idle, _LEAP, _STRIDE))
    onward = jnp.where(failed, 1 / 8, jnp.where(state.failed_once, 2, stride))
    # On a plateau records are chance, and only the failure tells where the limit is.
    backed_off = jnp.maximum(record_scale, scale / 4) / 2
    settled = jnp.where(failed, backed_off, scale * jnp.clip(headroom / 2, 0.25, 1))
    next_scale = jnp.where(ends, settled, scale * onward)
    if design.jump and is_brief(check.total_steps):
        next_scale = jnp.where(failed, next_scale, jnp.maximum(next_scale, _jump(design, check)))
    state = state._replace(
        window=open_window(jnp.where(undone, best, value), HISTORY),
        record_scale=record_scale,
        searching=~ends,
        failed_once=state.failed_once | failed,
    )
    return state, action(cut=False, revert=undone), next_scale, jnp.array(False)


def _jump(design: Design, check: Check) -> jax.Array:
    """The scale that the first trial points to if it is higher, or 0.

    At so low a rate, both the spread and the change in the value go as the rate.
    """
    assert check.total_steps is not None
    value, baseline, spread = check.values.value, check.values.baseline, check.spread
    by_spread = room(design.search_spread, jnp.maximum(spread.relative, spread.undiscounted))
    by_value = room(_JUMP_GAIN * abs(baseline), abs(value - baseline))
    factor = jnp.minimum(by_spread, by_value) * min(1, _JUMP_BUDGET / check.total_steps)
    # Params that wait for accumulated gradients show nothing, in this trial or in a later one.
    telling = ends_first_trial(check.total_steps, check.step) & (spread.undiscounted > 0)
    return jnp.where(telling & (factor > 1), check.scale * jnp.minimum(factor, _JUMP), 0)


def _is_futile(check: Check) -> jax.Array:
    """Whether to start again. Steps at far too low a rate gain nothing, and can do lasting harm.

    LAMB never grows a bias that they left tiny, and slow moments fill with one gradient.
    """
    value, _, _, best, baseline = check.values
    # Params at rest may be waiting for accumulated gradients, which a revert would drop.
    stirred = (check.spread.undiscounted > 0) & (check.spread.undiscounted < STILL)
    unchanged = (check.mark == best) & ~differs(jnp.minimum(best, value), baseline)
    return stirred & unchanged & ~check.run.pretrained & (check.scale < LARGEST_SCALE)
