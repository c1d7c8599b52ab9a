"""The second phase of `auto`: steers the rate by the spread, and lowers it when the value rises."""

from __future__ import annotations  # GPU images lag behind in Python.

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from nmlr._rule import Verdict, action
from nmlr.rules.auto_design import HISTORY, Check, Design, room
from nmlr.rules.auto_setbacks import Values, differs, exceeds, excused_in_vain, retreat
from nmlr.rules.nonmonotone import record, worst

if TYPE_CHECKING:
    from nmlr.rules.auto import AutoState

_FLAT = 0.005  # A value this close above the best is no miss.
# Without a budget: the gain that counts as a record, and the misses in a row that end a phase.
_STALLED_GAIN, _STALL, _FINISHED = 0.001, 3, 8
# With one, progress falters if a check gains less than this share of the last two's mean gain.
_FALTERING = 0.4
_BRISK = 0.2  # A fall over the window, as a share of the value, that outweighs any noise.


def track(design: Design, state: AutoState, check: Check) -> Verdict:
    value, best = check.values.value, check.values.best
    mark, open_ended = check.mark, check.total_steps is None
    missed = _falls_short(value, mark, open_ended)
    misses = jnp.where(_falls_short(value, best, open_ended), state.misses_in_a_row + 1, 0)
    # A setback that the window let pass comes to fill it, and could then stand for ever.
    stranded = missed & (misses % HISTORY == 0) & check.before(1)
    limit = jnp.where(stranded, mark, jnp.maximum(mark, worst(state.window)))
    late = ~check.before(design.retreat_from) & check.before(1)
    retreating = late & excused_in_vain(check.values, check.run)
    failed = exceeds(value, limit) | retreating
    if open_ended:
        stalled = state.stalled | (misses >= _STALL)
    else:  # To cross a hump takes the full push.
        stalled = _shows_noise(design, state, check) & (mark <= best)

    steering = check.before(design.track_until)
    most = jnp.where(stalled & open_ended, 1, jnp.where(state.failed_once, 1.5, 2))
    strayed = check.spread.relative
    if design.excuse_breakouts:
        strayed *= _breakout_discount(check.values)
    nudge = jnp.where(missed, 0.7, jnp.clip(room(design.track_spread, strayed), 0.75, most))
    factor = jnp.select([retreating, failed, steering], [retreat(value, best), 0.5, nudge], 1)
    state = state._replace(
        window=record(state.window, jnp.where(failed, best, value)),
        failed_once=state.failed_once | failed,
        misses_in_a_row=misses,
        stalled=stalled,
    )
    decision = action(cut=steering & missed, revert=failed)
    return state, decision, check.scale * factor, stalled & (misses >= _FINISHED)


def _falls_short(value: jax.Array, reference: jax.Array, open_ended: bool) -> jax.Array:
    if open_ended:
        return value >= reference - _STALLED_GAIN * jnp.abs(reference)
    # With a budget, a flat loss calls for a higher rate: annealing will come anyway.
    return value > reference + _FLAT * jnp.abs(reference)


def _shows_noise(design: Design, state: AutoState, check: Check) -> jax.Array:
    """Noise in the average makes its gains uneven; a run that lacks steps gains steadily."""
    value, previous, _, best, _ = check.values
    highest = worst(state.window)
    falters = previous - value < _FALTERING * ((highest - previous) / (HISTORY - 1))
    # Early gains shrink fast at any noise.
    faltered = state.stalled | falters & ~check.before(design.search_until)
    return faltered & ~differs(highest, jnp.minimum(best, value), _BRISK)


def _breakout_discount(values: Values) -> jax.Array:
    """Below 1 if this check gains more than all before it: to leave a plateau is not to stray."""
    value, _, _, best, baseline = values
    gained = (value < best) & differs(value, best)
    earlier_share = (baseline - best) / jnp.where(gained, baseline - value, 1)
    return jnp.where(gained, jnp.clip(2 * earlier_share, 0.25, 1), 1)
