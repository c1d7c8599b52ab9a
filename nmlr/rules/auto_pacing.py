"""What `auto` does by the step count: when it checks, averages, damps, pushes and anneals."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nmlr._pacing import Pacing, Sampling
from nmlr._state import ADAPTED, INNER_PROMPT, PRETRAINED, Ledger, has, traits
from nmlr._steps import REVERT_STEPS
from nmlr._tempering import Tempering

_HORIZON = 1 / 18  # The memory of the average, as a share of the steps so far.
# Steps in which the push takes over from the inner momentum; over a short horizon, they resonate.
_HANDOVER = 800
# A transformer's, as a share of the budget and in steps. Long runs gain little from it.
_WARMUP, _LONGEST_WARMUP = 0.3, 800
_BRIEF = 200  # A smaller budget is brief: the search has fewer than twenty trials.
_LEAK = 0.2  # With none, weights that have far to go or are seldom seen would be held back.


def horizon(total_steps: int | None, step: jax.Array) -> jax.Array:
    """The memory of the average, in steps."""
    return jnp.maximum(max(2, _search_interval(total_steps) / 2), _HORIZON * step.astype(float))


def has_long_trials(total_steps: int | None) -> bool:
    """Whether a revert leaves most of the steps between two of the search's checks."""
    return _search_interval(total_steps) >= 4 * REVERT_STEPS


def is_brief(total_steps: int | None) -> bool:
    return total_steps is not None and total_steps < _BRIEF


def ends_first_trial(total_steps: int | None, step: jax.Array) -> jax.Array:
    return step == _search_interval(total_steps)


def warmup_left(total_steps: int | None, step: jax.Array) -> jax.Array:
    """The share of a transformer's warm-up that is still to come."""
    length = min(_WARMUP * (total_steps or math.inf), _LONGEST_WARMUP)
    return jnp.maximum(0, 1 - step.astype(float) / length)


class Pace(NamedTuple):
    """The ingredients, which the benchmarks remove in turn."""

    first_scale: float = 1 / 512
    push: float = 0.75
    slow_push: float = 0.3  # With much inner momentum, which does the push's work and resonates.
    # The longest budget with caution. Longer ones gain little, and it reads the gradients again.
    caution_within: int = 4 * _HANDOVER
    prompt_warmup: int = 50  # The push's shortest, in steps, if the inner has no momentum.
    limit: float = 0.03
    anneal_over: float = 0.5  # A share of the budget.
    fade_push: bool = True
    long_average: bool = True


def pacing(total_steps: int | None, pace: Pace, last_link: bool) -> Pacing:
    short = _search_interval(total_steps)
    anneals = bool(total_steps and pace.anneal_over)

    def due(step: jax.Array, rule_state: Any) -> jax.Array:
        if total_steps is None:  # From 1/16 to 1/8 of the steps so far apart.
            # Over the search's interval, the value's noise would hide its fall.
            least = jnp.where(rule_state.searching, short, 4 * short)
            return step % jnp.maximum(least, _power_of_two_below(step) // 8) == 0
        apart = max(1, total_steps // 20) if is_brief(total_steps) else max(5 * short, 20)
        # A multiple, so that no check follows the search's last within a revert.
        long = short * math.ceil(apart / short)
        # Constant divisors fuse into one kernel; every step pays for each one more.
        settled = jnp.where(step > total_steps // 2, step % (2 * long), step % long)
        return (jnp.where(rule_state.searching, step % short, settled) == 0) | (step == total_steps)

    def stride(step: jax.Array) -> jax.Array:
        return _power_of_two_below(horizon(total_steps, step) / 4)

    def share_left(step: jax.Array) -> jax.Array:
        """Of the annealing."""
        assert total_steps is not None
        left = (total_steps - (step - 1)).astype(jnp.float32)
        return jnp.clip(left / (pace.anneal_over * total_steps), 0, 1)

    def envelope(step: jax.Array, ledger: Ledger, rule_state: Any) -> jax.Array:
        left = share_left(step)
        # A long average gains little from params that have all but stopped.
        gentle = _is_noisy(ledger, rule_state) & pace.long_average
        return jnp.where(gentle, left * (2 - left), left)

    def weights(step: jax.Array, ledger: Ledger, rule_state: Any) -> tuple[jax.Array, jax.Array]:
        weight = stride(step).astype(float) / horizon(total_steps, step)
        # Only while annealing: until then, the spread from this average steers the rate.
        left = share_left(step) if anneals else 1
        quieting = _is_noisy(ledger, rule_state) & (left < 1)
        weight = jnp.where(quieting & pace.long_average, weight / 2, weight)
        half = _HANDOVER if total_steps is None else total_steps / 2
        prompt = has(ledger, INNER_PROMPT)
        warmup = jnp.where(prompt, max(pace.prompt_warmup, half), max(_HANDOVER, half))
        warmed = jnp.minimum(1, step.astype(float) / warmup)
        # The lead is taken after the sample, which has closed a share `weight` of it.
        push = jnp.where(traits(ledger).slow_momentum, pace.slow_push, pace.push)
        multiple = push * warmed * weight / (1 - weight)
        # It carries the noise of earlier steps on, which a falling rate could not take back.
        multiple *= jnp.where(quieting & pace.fade_push, left, 1).astype(multiple.dtype)
        if total_steps is not None:
            multiple = jnp.where(step < total_steps, multiple, 0)
        return weight, multiple

    def uphill(step: jax.Array) -> jax.Array:
        # It fades, since in the noise of a long run one gradient cannot tell which way is up.
        return jnp.minimum(1, step.astype(float) / _HANDOVER) ** 2

    annealing = envelope if anneals else None
    sampling = Sampling(lambda step: step & (stride(step) - 1) == 0, weights)
    cautious = not last_link and (total_steps or math.inf) <= pace.caution_within
    tempering = Tempering(uphill if cautious else None, pace.limit, _LEAK)
    return Pacing(due, sampling, tempering, annealing, pace.first_scale, not last_link)


def _is_noisy(ledger: Ledger, rule_state: Any) -> jax.Array:
    # Weights that are held to a small spread gather little noise.
    return rule_state.stalled & ~has(ledger, PRETRAINED | ADAPTED)


def _search_interval(total_steps: int | None) -> int:
    return 16 if total_steps is None else max(3, total_steps // 100)


def _power_of_two_below(count: jax.Array) -> jax.Array:
    return 1 << (31 - jax.lax.clz(jnp.maximum(1, count.astype(jnp.int32))))
