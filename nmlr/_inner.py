"""What nmlr knows about the inner optimizer's state: schedules and cached gradients."""

import jax
import jax.numpy as jnp
import optax
from optax.schedules._inject import WrappedScheduleState

from nmlr import _trees

_COUNTERS = (optax.ScaleByScheduleState, WrappedScheduleState)
_LINE_SEARCHES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)


def has_schedule(state: optax.OptState) -> bool:
    return bool(_trees.find(state, _COUNTERS))


def schedule_step(state: optax.OptState) -> jax.Array:
    return jnp.max(jnp.stack(jax.tree.leaves(_trees.find(state, _COUNTERS))))


def at_schedule_step(state: optax.OptState, step: jax.Array) -> optax.OptState:
    return _trees.replace(state, _COUNTERS, lambda counter: _trees.like(counter, step))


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
