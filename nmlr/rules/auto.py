"""Finds the rate, tracks it, and anneals into the budget. docs/auto.md has the evidence."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nmlr import _options, _trees, _validate
from nmlr._controller import Controller, build
from nmlr._rule import REVERT, Rule, Verdict, action
from nmlr._spread import Corrections, Spread
from nmlr.rules import auto_pacing
from nmlr.rules.auto_setbacks import (
    STILL,
    Circumstances,
    Values,
    climb_under_way,
    differs,
    exceeds,
    excused_in_vain,
    retreat,
    to_beat,
)
from nmlr.rules.nonmonotone import Window, latest, open_window, record, worst

_HISTORY = 3
_FLAT = 0.005  # A value this close above the best is no miss.
_LEARNING = 0.03  # A gain on the baseline that shows that training has begun.
_LARGEST_SCALE, _LEAST_SPREAD = 2.0**24, 1e-20
_LEAP, _STRIDE = 16.0, 4.0  # The search's largest factors: while the value is idle, and after.
# Without a budget: the gain that counts as a record, and the misses in a row that end a phase.
_STALLED_GAIN, _STALL, _FINISHED = 0.001, 3, 8
# With one, progress falters if a check gains less than this share of the last two's mean gain.
_FALTERING = 0.4
_BRISK = 0.2  # A fall over the window, as a share of the value, that outweighs any noise.


@dataclasses.dataclass(frozen=True)
class Design:
    """The ingredients, which the benchmarks remove in turn. Times are shares of the budget."""

    search_until: float = 0.3
    search_spread: float = 0.08
    track_until: float = 0.5
    track_spread: float = 0.058
    heed_spread: bool = True
    corrections: Corrections = dataclasses.field(default_factory=Corrections)
    straight_steps: float = 4.0  # About how long momentum keeps the params on a straight line.
    slow_straight_steps: float = 20.0  # The same for much momentum.
    transformer_start: float = 3.0  # On a fresh transformer's spread at the first step.
    excuse_breakouts: bool = True
    excuse_setbacks: bool = True
    climb_until: float = 0.5
    retreat_from: float = 2 / 3
    undo_straying: bool = True
    restart: bool = True
    heed_small_gains: bool = True
    pace: auto_pacing.Pace = dataclasses.field(default_factory=auto_pacing.Pace)


class AutoState(NamedTuple):
    window: Window
    baseline: jax.Array
    previous_heldout: jax.Array  # The least since the last revert or excused rise.
    record_scale: jax.Array  # The scale that set the last record; 0 before the first.
    searching: jax.Array
    failed_once: jax.Array
    misses_in_a_row: jax.Array
    stalled: jax.Array  # With a budget, it fades the push. Without, it ends the rate's rise.


def auto(
    inner: optax.GradientTransformation | None = None,
    *,
    total_steps: int | None = None,
    pretrained: bool | None = None,
    **options: Any,
) -> Controller:
    """Trains from any starting rate, with nothing to tune. The result is `nmlr.best_params`.

    It starts far below the inner rate, and climbs until the params stray too far from their
    running average, or the held-out value suffers. It steers the rate to hold that distance, then
    anneals to zero. Checks judge the average, and the params are pushed on along its trend.
    Single elements of an update are shortened if they are long for their weight, and at first if
    momentum carries them uphill.

    Args:
      inner: The optimizer to wrap, with a constant rate; or None to be the last link of a chain.
      total_steps: How many times `update` will be called; later calls move nothing. Without it,
        the run anneals when progress stalls, and `done` says when to stop.
      pretrained: Whether the weights that move were trained before, or adapt such weights, and so
        need a lower rate. By default it is read from the weights.
      **options: `heldout_fn` and the others of `nmlr.control`, except `every` and `warmup`.

    Example:
      >>> import nmlr, optax, jax, jax.numpy as jnp
      >>> loss = lambda w: jnp.sum((w - 3) ** 2)
      >>> tx = nmlr.auto(optax.sgd(1e-4), total_steps=100, heldout_fn=loss)  # Far too low.
      >>> params = jnp.zeros(2)
      >>> state = tx.init(params)
      >>> for _ in range(100):
      ...     updates, state = tx.update(jax.grad(loss)(params), state, params)
      ...     params = optax.apply_updates(params, updates)
      >>> print(loss(nmlr.best_params(state)) < 1e-4)
      True
    """
    _validate.choice("pretrained", pretrained, (None, True, False))
    design = Design(corrections=Corrections(pretrained=pretrained))
    return designed(design, inner, total_steps=total_steps, **options)


def designed(
    design: Design,
    inner: optax.GradientTransformation | None,
    *,
    total_steps: int | None,
    **options: Any,
) -> Controller:
    for name in ("every", "warmup"):
        if options.get(name) is not None:
            raise ValueError(f"`{name}` must be left to `auto`, got {options[name]!r}.")
    if total_steps is not None:
        _validate.integer("total_steps", total_steps, 2)
    parsed = _options.parse({**options, "warmup": 0})
    has_statistics = any(map(_trees.is_inexact, jax.tree.leaves(parsed.model_state)))
    rule = _rule(design, total_steps, has_statistics)
    pacing = auto_pacing.pacing(total_steps, design.pace, last_link=inner is None)
    return build(inner, rule, parsed, pacing._replace(corrections=design.corrections))


def _rule(design: Design, total_steps: int | None, has_statistics: bool) -> Rule:
    def before(share: float, step: jax.Array) -> jax.Array:
        return jnp.array(True) if total_steps is None else step < int(share * total_steps)

    def init(baseline: jax.Array) -> AutoState:
        no = jnp.array(False)
        return AutoState(
            window=open_window(baseline, _HISTORY),
            baseline=baseline,
            previous_heldout=baseline,
            record_scale=jnp.zeros_like(baseline),
            searching=jnp.array(design.search_until > 0),
            failed_once=no,
            misses_in_a_row=jnp.int32(0),
            stalled=no,
        )

    def search(
        state: AutoState, values: Values, scale: Any, step: Any, spread: Spread, mark: Any, run: Any
    ) -> Verdict:
        value, best = values.value, values.best
        record_scale = jnp.where(value < mark, scale, state.record_scale)
        gain = state.baseline - jnp.minimum(best, value)
        learning = gain > _LEARNING * jnp.abs(state.baseline)
        idle = ~learning & ~differs(value, latest(state.window))
        failed = exceeds(value, mark)
        # A failure before any learning may be a fluke or too high a start: try once more.
        ends = failed & (record_scale > 0) & (learning | state.failed_once)
        in_time = before(design.search_until, step)
        strayed = learning & (spread.relative > design.search_spread)
        if design.heed_small_gains:
            # A loss that is mostly noise or a constant never gains `_LEARNING`. But while the gains
            # keep pace with the rate, the params may only be growing into their size.
            slowing = best - value <= (state.baseline - best) / 2
            strayed |= slowing & (spread.certain > design.search_spread)
        ends |= strayed | ~in_time
        # Even if the value fell: the harm of straying shows only later.
        undone = failed | (strayed & in_time & (mark == best) & design.undo_straying)
        if design.restart and auto_pacing.has_long_trials(total_steps):
            # Steps at far too low a rate leave a trace: LAMB, for one, never grows a tiny bias.
            stirred = (spread.undiscounted > _LEAST_SPREAD) & (spread.undiscounted < STILL)
            futile = stirred & (mark == best) & ~differs(jnp.minimum(best, value), state.baseline)
            undone |= futile & ~ends & ~run.pretrained & (scale < _LARGEST_SCALE)

        room = design.search_spread / spread.relative
        stride = jnp.clip(room / 4, 2, jnp.where(idle, _LEAP, _STRIDE))
        onward = jnp.where(failed, 1 / 8, jnp.where(state.failed_once, 2, stride))
        # On a plateau records are chance, and only the failure tells where the limit is.
        backed_off = jnp.maximum(record_scale, scale / 4) / 2
        settled = jnp.where(failed, backed_off, scale * jnp.clip(room / 2, 0.25, 1))
        next_scale = jnp.where(ends, settled, scale * onward)
        state = state._replace(
            window=open_window(jnp.where(undone, best, value), _HISTORY),
            record_scale=record_scale,
            searching=~ends,
            failed_once=state.failed_once | failed,
        )
        return state, action(cut=False, revert=undone), next_scale, jnp.array(False)

    def falls_short(value: jax.Array, reference: jax.Array) -> jax.Array:
        if total_steps is None:
            return value >= reference - _STALLED_GAIN * jnp.abs(reference)
        # With a budget, a flat loss calls for a higher rate: annealing will come anyway.
        return value > reference + _FLAT * jnp.abs(reference)

    def shows_noise(state: AutoState, value: Any, best: Any, step: Any) -> jax.Array:
        """Noise in the average makes its gains uneven; a run that lacks steps gains steadily."""
        highest, previous = worst(state.window), latest(state.window)
        falters = previous - value < _FALTERING * ((highest - previous) / (_HISTORY - 1))
        # Early gains shrink fast at any noise.
        faltered = state.stalled | falters & ~before(design.search_until, step)
        return faltered & ~differs(highest, jnp.minimum(best, value), _BRISK)

    def track(
        state: AutoState, values: Values, scale: Any, step: Any, spread: Spread, mark: Any, run: Any
    ) -> Verdict:
        value, best = values.value, values.best
        missed = falls_short(value, mark)
        misses = jnp.where(falls_short(value, best), state.misses_in_a_row + 1, 0)
        # A setback that the window let pass comes to fill it, and could then stand for ever.
        stranded = missed & (misses % _HISTORY == 0) & before(1, step)
        limit = jnp.where(stranded, mark, jnp.maximum(mark, worst(state.window)))
        late = ~before(design.retreat_from, step) & before(1, step)
        retreating = late & excused_in_vain(values, run)
        failed = exceeds(value, limit) | retreating
        if total_steps is None:
            stalled = state.stalled | (misses >= _STALL)
        else:  # To cross a hump takes the full push.
            stalled = shows_noise(state, value, best, step) & (mark <= best)
        steering = before(design.track_until, step)
        most = jnp.where(stalled & (total_steps is None), 1, jnp.where(state.failed_once, 1.5, 2))
        strayed = spread.relative
        if design.excuse_breakouts:
            strayed *= _breakout_discount(state.baseline, best, value)
        nudge = jnp.where(missed, 0.7, jnp.clip(design.track_spread / strayed, 0.75, most))
        scale *= jnp.select([retreating, failed, steering], [retreat(value, best), 0.5, nudge], 1)
        state = state._replace(
            window=record(state.window, jnp.where(failed, best, value)),
            failed_once=state.failed_once | failed,
            misses_in_a_row=misses,
            stalled=stalled,
        )
        return (
            state,
            action(cut=steering & missed, revert=failed),
            scale,
            stalled & (misses >= _FINISHED),
        )

    def decide(
        state: AutoState,
        value: Any,
        best: Any,
        scale: Any,
        step: Any,
        spread: Spread,
        by_matrix: Any,
        traits: Any,
    ) -> Verdict:
        # An average of a few steps stays close to the params even at far too high a rate.
        slow = traits.slow_momentum
        straight = jnp.where(slow, design.slow_straight_steps, design.straight_steps)
        more = jnp.hypot(1, straight / auto_pacing.horizon(total_steps, step))
        # At the full spread, a transformer's first steps can stall it for good.
        gentler = design.transformer_start ** auto_pacing.warmup_left(total_steps, step)
        spread = spread.times(more * jnp.where(traits.fresh_transformer, gentler, 1))
        values = Values(value, latest(state.window), state.previous_heldout, best, state.baseline)
        in_time = total_steps is not None and step <= int(design.climb_until * total_steps)
        run = Circumstances(
            searching=state.searching,
            missed_before=state.misses_in_a_row > 0,
            failed_before=state.failed_once,
            in_time_to_climb=in_time,
            pretrained=traits.pretrained,
            has_statistics=has_statistics,
        )
        mark = to_beat(values, spread.undiscounted, run) if design.excuse_setbacks else best
        # In the search small matrices may still be growing, and a hump takes the full rate.
        # The spread of trained weights heeds each matrix already.
        exempt = state.searching | climb_under_way(values, run) | traits.pretrained
        floor = jnp.where(exempt, 0, more * by_matrix)
        spread = spread._replace(relative=jnp.maximum(spread.relative, floor))
        spread = spread if design.heed_spread else optax.tree.zeros_like(spread)
        spread, mark = _trees.computed_once((spread.at_least(_LEAST_SPREAD), mark))
        arguments = state, values, scale, step, spread, mark, run
        state, decision, scale, done = _trees.select(
            state.searching, search(*arguments), track(*arguments)
        )
        least = jnp.where(decision == REVERT, best, jnp.minimum(mark, value))
        state = state._replace(previous_heldout=least)
        if total_steps is not None:
            done = step >= total_steps
        return state, decision, jnp.minimum(scale, _LARGEST_SCALE), done

    extras = "step", "spread", "by_matrix", "traits"
    return Rule(init, decide, lambda state: worst(state.window), extras)


def _breakout_discount(baseline: jax.Array, best: jax.Array, value: jax.Array) -> jax.Array:
    """Below 1 if this check gains more than all before it: to leave a plateau is not to stray."""
    gained = (value < best) & differs(value, best)
    earlier_share = (baseline - best) / jnp.where(gained, baseline - value, 1)
    return jnp.where(gained, jnp.clip(2 * earlier_share, 0.25, 1), 1)
