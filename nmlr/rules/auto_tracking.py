"""The second phase of `auto`: steers the rate by the spread, and lowers it when the value rises."""

from __future__ import annotations  # GPU images lag behind in Python.

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from nmlr._rule import Verdict, action, differs, exceeds
from nmlr.rules.auto_design import HISTORY, Check, Design, room
from nmlr.rules.auto_setbacks import Values, excused_in_vain, may_climb, retreat
from nmlr.rules.nonmonotone import record, worst

if TYPE_CHECKING:
    from nmlr.rules.auto import AutoState

_FLAT = 0.005  # A value this close above the best is no miss.
# Without a budget: the gain that counts as progress, and the checks without any that end the run.
# A young run gets more, since its checks are few steps apart and luck counts for more.
_PROGRESS, _FINISHED, _FINISHED_YOUNG = 0.001, 8, 12
# With one, progress falters if a check gains less than this share of the last two's mean gain.
_FALTERING = 0.4
_BRISK = 0.2  # A fall over the window, as a share of the value, that outweighs any noise.


class _Standing(NamedTuple):
    """How a run stands at a check."""

    missed: jax.Array
    misses_in_a_row: jax.Array
    steering: jax.Array | bool  # Whether the rate follows the spread, or falls at a miss.
    goes_on: jax.Array | bool
    noisy: jax.Array | bool = False
    done: jax.Array | bool = False
    capped: jax.Array | bool = False  # Whether the rate may not rise.


def track(design: Design, state: AutoState, check: Check) -> Verdict:
    value, best, mark = check.values.value, check.values.best, check.mark
    stand = _without_budget if check.total_steps is None else _within_budget
    missed, misses, steering, goes_on, noisy, done, capped = stand(design, state, check)
    # A setback that the window let pass comes to fill it, and could then stand for ever.
    stranded = missed & (misses % HISTORY == 0) & goes_on
    limit = jnp.where(stranded, mark, jnp.maximum(mark, worst(state.window)))
    late = ~check.before(design.retreat_from) & check.before(1)
    retreating = late & excused_in_vain(check.values, check.run)
    failed = exceeds(value, limit) | retreating

    # `jnp.select` is a reduction, whose buffers would slow every step.
    most = jnp.where(capped, 1, jnp.where(state.failed_once, 1.5, 2))
    strayed = check.spread.relative
    if design.excuse_breakouts:
        strayed *= _breakout_discount(check.values)
    nudge = jnp.where(missed, 0.7, jnp.clip(room(design.track_spread, strayed), 0.75, most))
    cut = jnp.where(retreating, retreat(value, best), 0.5)
    factor = jnp.where(failed, cut, jnp.where(steering, nudge, 1))
    state = state._replace(
        window=record(state.window, jnp.where(failed, best, value)),
        failed_once=state.failed_once | failed,
        misses_in_a_row=misses,
        stalled=jnp.asarray(noisy),
    )
    decision = action(cut=steering & missed, revert=failed)
    return state, decision, check.scale * factor, jnp.asarray(done)


def _within_budget(design: Design, state: AutoState, check: Check) -> _Standing:
    """A flat value calls for a higher rate: annealing will come anyway."""
    value, best = check.values.value, check.values.best
    return _Standing(
        missed=_is_above(value, check.mark),
        misses_in_a_row=jnp.where(_is_above(value, best), state.misses_in_a_row + 1, 0),
        steering=check.before(design.track_until),
        goes_on=check.before(1),
        # To cross a hump takes the full push.
        noisy=_shows_noise(design, state, check) & (check.mark <= best),
    )


def _without_budget(design: Design, state: AutoState, check: Check) -> _Standing:
    """A flat value calls for annealing, unless the run may be on a plateau or a hump."""
    value, best = check.values.value, check.values.best
    patient = may_climb(check.values, check.run)

    def falls_short(reference: jax.Array) -> jax.Array:
        stalls = value >= reference - _PROGRESS * jnp.abs(reference)
        return jnp.where(patient, _is_above(value, reference), stalls)

    # On changing data half of a stalled run's checks are gains by luck, and it would never end. So
    # there it takes two gains in a row to make up for one miss.
    vary, twice = check.run.data_vary, check.values.previous <= best
    left = jnp.where(vary, jnp.maximum(0, state.misses_in_a_row - twice.astype(jnp.int32)), 0)
    misses = jnp.where(falls_short(best), state.misses_in_a_row + 1, left)
    unlearnt = check.values.gained_little() & ~check.run.pretrained
    done = jnp.where(check.before(1), (misses >= _FINISHED_YOUNG) & ~unlearnt, misses >= _FINISHED)
    missed, capped = falls_short(check.mark), vary & (misses > 0)
    return _Standing(missed, misses, steering=True, goes_on=True, done=done, capped=capped)


def _is_above(value: jax.Array, reference: jax.Array) -> jax.Array:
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
