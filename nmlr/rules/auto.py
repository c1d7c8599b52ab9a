"""Finds the rate, tracks it, and anneals into the budget. docs/auto.md has the evidence."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nmlr import _options, _trees, _validate
from nmlr._controller import Controller, build
from nmlr._rule import REVERT, Rule, Verdict
from nmlr._spread import Corrections, Spread
from nmlr.rules import auto_pacing
from nmlr.rules.auto_design import HISTORY, LARGEST_SCALE, Check, Design, deadline
from nmlr.rules.auto_search import search
from nmlr.rules.auto_setbacks import Circumstances, Values, climb_under_way, to_beat
from nmlr.rules.auto_tracking import track
from nmlr.rules.nonmonotone import Window, latest, open_window, worst


class AutoState(NamedTuple):
    window: Window
    baseline: jax.Array
    previous_heldout: jax.Array  # The least since the last revert or excused rise.
    record_scale: jax.Array  # The scale that set the last record; 0 before the first.
    searching: jax.Array
    failed_once: jax.Array
    misses_in_a_row: jax.Array
    stalled: jax.Array  # Marks a noisy run. It is read only with a budget.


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
    momentum carries them uphill. The held-out data may change from check to check.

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
    pacing = pacing._replace(
        corrections=design.corrections, map_values=_map_values if design.pair else None
    )
    return build(inner, rule, parsed, pacing)


def _map_values(change: Callable[[jax.Array], jax.Array], state: AutoState) -> AutoState:
    return state._replace(
        window=state.window._replace(recent_values=change(state.window.recent_values)),
        baseline=change(state.baseline),
        previous_heldout=change(state.previous_heldout),
    )


def _rule(design: Design, total_steps: int | None, has_statistics: bool) -> Rule:
    def init(baseline: jax.Array) -> AutoState:
        no = jnp.array(False)
        return AutoState(
            window=open_window(baseline, HISTORY),
            baseline=baseline,
            previous_heldout=baseline,
            record_scale=jnp.zeros_like(baseline),
            searching=jnp.array(design.search_until > 0),
            failed_once=no,
            misses_in_a_row=jnp.int32(0),
            stalled=no,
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
        in_time = step <= deadline(design.climb_until, total_steps)
        run = Circumstances(
            searching=state.searching,
            missed_before=state.misses_in_a_row > 0,
            failed_before=state.failed_once,
            in_time_to_climb=in_time,
            pretrained=traits.pretrained,
            has_statistics=has_statistics,
            data_vary=traits.data_vary,
        )
        mark = to_beat(values, spread.undiscounted, run) if design.excuse_setbacks else best
        heeds_each_matrix = traits.pretrained & ~traits.adapted
        # In the search small matrices may still be growing, and a hump takes the full rate.
        exempt = state.searching | climb_under_way(values, run) | heeds_each_matrix
        floor = jnp.where(exempt, 0, more * by_matrix)
        spread = spread._replace(relative=jnp.maximum(spread.relative, floor))
        spread = spread if design.heed_spread else optax.tree.zeros_like(spread)
        spread, mark = _trees.computed_once((spread, mark))
        check = Check(values, mark, spread, scale, step, total_steps, run)
        state, decision, scale, done = _trees.select(
            state.searching, search(design, state, check), track(design, state, check)
        )
        decision, scale = _trees.computed_once((decision, scale))
        least = jnp.where(decision == REVERT, best, jnp.minimum(mark, value))
        state = state._replace(previous_heldout=least)
        if total_steps is not None:
            done = step >= total_steps
        return state, decision, jnp.minimum(scale, LARGEST_SCALE), done

    extras = "step", "spread", "by_matrix", "traits"
    return Rule(init, decide, lambda state: worst(state.window), extras)
