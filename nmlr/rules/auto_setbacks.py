"""Tells a rise that the rate caused from one that no lower rate would prevent.

A held-out value can be noisy or lucky, and it can get worse before it gets better: an F1 score
does, a loss while BatchNorm statistics settle, and that of a model that memorises before it
generalises. A revert then leads to the same rise again, and each one lowers the rate, until the run
is lost.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nmlr._rule import differs, exceeds, huge

_CREEP = 0.001  # At the foot of a hump, a smaller one is taken for a dead network.
STILL, _CALM = 0.005, 0.04  # Spreads at which params can hardly come to harm, and seldom do.
_UPHILL = 2.0  # A rise above the best, over the best's gain on the baseline.
_BLOW_UP = 4.0  # A rise, over the value, that is never excused.
_HEIGHT, _STEEP = 0.03, 10.0  # A clear rise above the best: over the best, or over its gain.
_LITTLE = 0.15  # A gain on the baseline, as a share of it, that leaves a revert little to protect.
_HARMLESS = 0.001  # The rise, as a share of the best, at which a retreat aims.


class Values(NamedTuple):
    """A check's held-out value, and the earlier ones that it is judged by."""

    value: jax.Array
    previous: jax.Array
    least: jax.Array  # Since the last revert or excused rise.
    best: jax.Array
    baseline: jax.Array

    def rises_by_over(self, gains: float) -> jax.Array:
        """Whether the value is above the best by over this multiple of the best's gain."""
        return self.value - self.best > gains * (self.baseline - self.best)

    def gained_little(self) -> jax.Array:
        return ~differs(self.best, self.baseline, _LITTLE)


class Circumstances(NamedTuple):
    searching: jax.Array
    missed_before: jax.Array
    failed_before: jax.Array
    in_time_to_climb: jax.Array  # Only a deadline can end a vain climb.
    pretrained: jax.Array  # Trained weights have no hump before them.
    has_statistics: bool
    data_vary: jax.Array


def to_beat(values: Values, spread: jax.Array, run: Circumstances) -> jax.Array:
    """What the value is held against: itself if its rise is excused, else the least or the best."""
    value, previous, least, best, _ = values
    still, calm = run.searching & (spread < STILL), spread < _CALM
    # A dead network is flat, at about the baseline. With BatchNorm, networks seldom die.
    alive = values.rises_by_over(_UPHILL) | run.has_statistics
    changing = differs(value, previous)
    doubtful = calm & jnp.where(run.searching, alive, run.missed_before & changing)
    climbing = _on_a_hump(values, calm, run) & (alive | differs(value, previous, _CREEP))
    excused = exceeds(value, least) & (still | doubtful) | (value > least) & climbing
    excused &= _is_bounded(value, least)
    return jnp.where(excused, value, jnp.where(still | alive | changing | climbing, least, best))


def climb_under_way(values: Values, run: Circumstances) -> jax.Array:
    """Whether an excused rise still stands, where a climb is allowed."""
    return may_climb(values, run) & (values.least > values.best)


def excused_in_vain(values: Values, run: Circumstances) -> jax.Array:
    """Late in a run, whether the rate's noise hides the little that there was to gain.

    Slow statistics can keep a good model's value up for longer than any hump.
    """
    raised = exceeds(values.value, values.best) & _is_bounded(values.value, values.best)
    return raised & values.gained_little() & (not run.has_statistics)


def retreat(value: jax.Array, best: jax.Array) -> jax.Array:
    """The factor on the rate that makes a rise harmless, if it is noise: that goes as the rate."""
    rise = jnp.where(value > best, value - best, 1)
    return jnp.clip(_HARMLESS * jnp.abs(best) / rise, _HARMLESS / _BLOW_UP, 0.5)


def _is_bounded(value: jax.Array, least: jax.Array) -> jax.Array:
    # A score of zero gives no measure of a rise.
    return jnp.where(least == 0, value < huge(value), value - least <= _BLOW_UP * abs(least))


def may_climb(values: Values, run: Circumstances) -> jax.Array:
    return run.in_time_to_climb & ~run.pretrained & values.gained_little()


def _on_a_hump(values: Values, calm: jax.Array, run: Circumstances) -> jax.Array:
    """To cross a hump takes the full rate, so a climb that began calmly goes on at any spread."""
    begun = climb_under_way(values, run) | may_climb(values, run) & run.failed_before & calm
    # Any other rise may be the noise of too high a rate on a weak signal.
    clear = differs(values.value, values.best, _HEIGHT) | values.rises_by_over(_STEEP)
    return begun & (calm & ~run.searching | clear)
