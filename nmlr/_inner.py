"""What nmlr knows about the inner optimizer's state: schedules, cached gradients, health."""

from typing import Any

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


def is_poisoned(state: Any, fresh: Any) -> jax.Array:
    """Whether anything is non-finite that was finite at first; some states hold inf by design."""
    return _trees.any_leaf(
        lambda now, at_first: (
            ~jnp.isfinite(_trees.digest(now)) & jnp.isfinite(_trees.digest(at_first))
        ),
        state,
        fresh,
    )
