"""Shortens the elements of an update that would do harm."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from nmlr import _steps, _trees
from nmlr._state import INNER_LAGS, ControllerState, has


class Tempering(NamedTuple):
    """What becomes of single elements of the scaled updates.

    Attributes:
      uphill: From the count of `update` calls, a factor on those that momentum carries uphill.
      limit: The share of its size by which an element may move freely.
      leak: The share that it keeps of any more.
    """

    uphill: Callable[[jax.Array], jax.Array] | None
    limit: float
    leak: float


def tempered(
    tempering: Tempering,
    state: ControllerState,
    updates: optax.Updates,
    params: optax.Params,
    grads: optax.Updates,
) -> optax.Updates:
    uphill, limit, leak = tempering
    if uphill is not None:
        factor = jnp.where(has(state.ledger.unpacked(), INNER_LAGS), uphill(state.num_updates), 1)
        updates = _cautious(updates, params, grads, factor)
    # The limit anneals too, or the longest steps would not.
    annealed = limit if state.envelope is None else limit * state.envelope
    return _steps.map_trained(_limit_leaf, updates, params, free=(1 - leak) * annealed, leak=leak)


def _cautious(
    updates: optax.Updates, params: optax.Params, grads: optax.Updates, factor: jax.Array
) -> optax.Updates:
    """`updates`, with `factor` on the elements that lead up the gradient."""
    if _trees.shapes(grads) != _trees.shapes(updates):  # One gradient for each example, say.
        return updates
    grads = _trees.like(updates, grads)
    return _steps.map_trained(_damp_leaf, updates, params, grads, factor=factor)


@jax.jit
def _damp_leaf(update: jax.Array, _: jax.Array, grad: jax.Array, factor: jax.Array) -> jax.Array:
    uphill = (_trees.widened(update) * _trees.widened(grad).conj()).real > 0
    return jnp.where(uphill, update * factor.astype(update.dtype), update)


@functools.partial(jax.jit, static_argnames="leak")
def _limit_leaf(update: jax.Array, param: jax.Array, free: jax.Array, leak: float) -> jax.Array:
    """A real element keeps a share `leak` of its update, and the rest up to `free` of its size."""
    if jnp.iscomplexobj(update):
        return update
    wide = _trees.widened(update)
    size = jnp.maximum(abs(_trees.widened(param)), _trees.usual_element(update))
    room = size * free.astype(wide.dtype)
    low, high = leak * wide - room, leak * wide + room
    # `clip` takes three times the instructions on a CPU, for its care with NaN.
    below = jnp.where(wide > high, high, wide)
    return jnp.where(below < low, low, below).astype(update.dtype)
