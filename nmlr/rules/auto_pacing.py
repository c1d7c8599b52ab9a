"""What `auto` does by the step count alone: when it checks, averages, pushes and anneals."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from nmlr._pacing import Pacing, Sampling

_HORIZON = 1 / 18  # The memory of the average, as a share of the steps so far.
_PUSH_WARMUP = 800  # Steps. A push over a short horizon resonates with the inner momentum.


def horizon(total_steps: int | None, step: jax.Array) -> jax.Array:
    """The memory of the average, in steps."""
    return jnp.maximum(max(2, _search_interval(total_steps) / 2), _HORIZON * step.astype(float))


def pacing(total_steps: int | None, first_scale: float, push: float, anneal_over: float) -> Pacing:
    short = _search_interval(total_steps)

    def due(step: jax.Array, rule_state: Any) -> jax.Array:
        if total_steps is None:  # From 1/16 to 1/8 of the steps so far apart.
            return step % jnp.maximum(short, _power_of_two_below(step) // 8) == 0
        # A multiple, so that no check follows the search's last within a revert.
        long = short * max(5, math.ceil(min(20, total_steps // 8) / short))
        # Constant divisors fuse into one kernel; every step pays for each one more.
        settled = jnp.where(step > total_steps // 2, step % (2 * long), step % long)
        return (jnp.where(rule_state.searching, step % short, settled) == 0) | (step == total_steps)

    def sampling(step: jax.Array) -> Sampling:
        steps = horizon(total_steps, step)
        stride = _power_of_two_below(steps / 4)
        weight = stride.astype(float) / steps
        warmed = jnp.minimum(1, step.astype(float) / max(_PUSH_WARMUP, (total_steps or 0) / 2))
        # The lead is taken after the sample, which has closed a share `weight` of it.
        multiple = push * warmed * weight / (1 - weight)
        if total_steps is not None:
            multiple = jnp.where(step < total_steps, multiple, 0)
        return Sampling(step & (stride - 1) == 0, weight, multiple)

    def envelope(step: jax.Array) -> jax.Array:
        assert total_steps is not None
        left = (total_steps - (step - 1)).astype(jnp.float32)
        return jnp.clip(left / (anneal_over * total_steps), 0, 1)

    return Pacing(due, sampling, envelope if total_steps and anneal_over else None, first_scale)


def _search_interval(total_steps: int | None) -> int:
    return 16 if total_steps is None else max(3, total_steps // 100)


def _power_of_two_below(count: jax.Array) -> jax.Array:
    return 1 << (31 - jax.lax.clz(jnp.maximum(1, count.astype(jnp.int32))))
