"""What nmlr knows about the inner optimizer's state: schedules, cached gradients, health."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from optax.schedules._inject import WrappedScheduleState

from nmlr import _trees

_COUNTERS = (optax.ScaleByScheduleState, WrappedScheduleState)
_LINE_SEARCHES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)


def schedule_step(state: optax.OptState) -> jax.Array:
    return jnp.max(jnp.stack(jax.tree.leaves(_trees.find(state, _COUNTERS))))


def _at_schedule_step(state: optax.OptState, step: jax.Array) -> optax.OptState:
    return _trees.replace(state, _COUNTERS, lambda counter: _trees.like(counter, step))


def warmup_end(
    inner: optax.GradientTransformationExtraArgs, state: optax.OptState, params: optax.Params
) -> jax.Array | None:
    """The schedule step at which the inner rate peaks, or None without a schedule.

    Schedules are closures, so their shape is read from the updates that they give a
    one-element stand-in for each parameter, on a grid of steps 4% apart.
    """
    if not _trees.find(state, _COUNTERS):
        return None
    zeros = jax.tree.map(lambda leaf: jnp.zeros((1,) * len(leaf.shape), jnp.float32), params)
    ones = jax.tree.map(jnp.ones_like, zeros)

    def update_size(step: jax.Array) -> jax.Array:
        def advance(carry: Any) -> Any:
            updates, probe = inner.update(ones, carry[1], zeros)
            return jnp.sum(jnp.abs(ravel_pytree(updates)[0])).astype(jnp.float32), probe

        def unfinished(carry: Any) -> jax.Array:
            # `MultiSteps` emits zeros until it has accumulated a batch.
            waiting = [each.mini_step > 0 for each in _trees.find(carry[1], optax.MultiStepsState)]
            return jnp.any(jnp.array([carry[0] < 0, *waiting]))

        start = jnp.float32(-1), _at_schedule_step(inner.init(zeros), step)
        return jax.lax.while_loop(unfinished, advance, start)[0]

    @jax.jit
    def first_peak() -> jax.Array:
        steps = jnp.array([0, *sorted({round(2 ** (i / 16)) for i in range(16 * 22)})], jnp.int32)
        sizes = jax.lax.map(update_size, steps)
        stops_rising = (sizes >= 0.9 * sizes.max()) & (sizes >= jnp.append(sizes[1:], sizes[-1]))
        return steps[jnp.argmax(stops_rising)]

    # An optimizer that needs keywords or real shapes cannot be probed; `warmup=` serves there.
    with contextlib.suppress(TypeError, ValueError):
        return first_peak()
    return jnp.int32(0)


def restarted(
    inner: optax.GradientTransformation, state: optax.OptState, params: optax.Params
) -> optax.OptState:
    """A fresh state whose schedules go on from where `state` has them."""
    counters = iter(_trees.find(state, _COUNTERS))
    return _trees.replace(inner.init(params), _COUNTERS, lambda _: next(counters))


def without_cached_gradient(state: optax.OptState, stale: jax.Array) -> optax.OptState:
    """Makes `optax.value_and_grad_from_state` recompute after a step that nmlr has changed."""
    return _trees.replace(
        state,
        _LINE_SEARCHES,
        lambda search: search._replace(value=jnp.where(stale, jnp.inf, search.value)),
    )


def is_poisoned(state: Any, fresh: Any) -> jax.Array:
    """Whether anything is non-finite that was finite at first; some states hold inf by design."""
    return _trees.any_leaf(
        lambda now, at_first: (
            ~jnp.isfinite(_trees.digest(now)) & jnp.isfinite(_trees.digest(at_first))
        ),
        state,
        fresh,
    )
