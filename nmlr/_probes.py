"""What the inner optimizer does, read from its updates to one-element stand-ins for the params.

Optimizers are closures, so there is nothing else to ask. XLA merges the stand-ins of one rank, and
so compiles a few kernels instead of some for each leaf, unless they pass into or around a loop.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from nmlr import _inner, _trees
from nmlr._state import INNER_LAGS, INNER_PROMPT, INNER_SLOW

_SLOW = 0.97  # The coefficient above which momentum counts as slow.
_SMALL = 2.0**-10  # A gradient that no clipping shortens.


def warmup_end(
    inner: optax.GradientTransformationExtraArgs, state: optax.OptState, params: optax.Params
) -> jax.Array | None:
    """The step at which the rate peaks, on a grid 4% apart; or None without a schedule."""
    if not _inner.has_schedule(state):
        return None

    def update_size(step: jax.Array) -> jax.Array:
        zeros = _stand_ins(params)

        def advance(carry: Any) -> Any:
            updates, probe = inner.update(optax.tree.ones_like(zeros), carry[1], zeros)
            return optax.tree.norm(updates, ord=1).astype(jnp.float32), probe

        def unfinished(carry: Any) -> jax.Array:
            waiting = [each.mini_step > 0 for each in _trees.find(carry[1], optax.MultiStepsState)]
            return jnp.any(jnp.array([carry[0] < 0, *waiting]))

        start = jnp.float32(-1), _inner.at_schedule_step(inner.init(zeros), step)
        if _trees.find(state, optax.MultiStepsState):  # It emits zeros until it has a whole batch.
            return jax.lax.while_loop(unfinished, advance, start)[0]
        return advance(start)[0]

    def first_peak() -> jax.Array:
        steps = jnp.array([0, *sorted({round(2 ** (i / 16)) for i in range(16 * 22)})], jnp.int32)
        sizes = jax.lax.map(update_size, steps)
        stops_rising = (sizes >= 0.9 * sizes.max()) & (sizes >= jnp.append(sizes[1:], sizes[-1]))
        return steps[jnp.argmax(stops_rising)]

    return _or_zero(jax.jit(first_peak))


def momentum_flags(inner: optax.GradientTransformationExtraArgs, params: optax.Params) -> jax.Array:
    """`INNER_LAGS` for descent with momentum, `INNER_PROMPT` for descent without, else 0.

    So it is 0 for ascent, accumulation and added noise, and for collectives: there the gradients
    that `update` is given are private or differ between replicas, and must not shape the step.
    With much momentum, `INNER_SLOW` is set too.
    """

    @jax.jit
    def respond(state: optax.OptState, grads: Any, zeros: Any) -> tuple[optax.OptState, jax.Array]:
        updates, state = inner.update(grads, state, zeros)
        return state, ravel_pytree(updates)[0]

    @jax.jit
    def classify() -> jax.Array:
        zeros = _stand_ins(params)

        def feed(state: optax.OptState, *grads: float) -> tuple[optax.OptState, jax.Array]:
            """The state after these gradients, and the sign of the last response; NaN if mixed."""
            for grad in grads:
                state, response = respond(state, optax.tree.full_like(zeros, _SMALL * grad), zeros)
            up, down = (response > 0).any(), (response < 0).any()
            mixed = up & down | jnp.isnan(response).any()
            return state, jnp.select([mixed, up, down], [jnp.nan, 1.0, -1.0], 0.0)

        # Two zeros first, since a warm-up hides noise from the first step.
        state, first = feed(inner.init(zeros), 0)
        state, second = feed(state, 0)
        state, pushed = feed(state, 1)
        again, pushed_again = feed(state, 1)
        descends = (first == 0) & (second == 0) & (pushed == -1) & (pushed_again == -1)
        coasting = feed(again, 0)[1]
        # Momentum above `_SLOW` outweighs the opposite gradient of that size. So does one that
        # follows a normalisation, but that outweighs one of the full size too.
        slow = (feed(state, -_SLOW, 0)[1] == -1) & (feed(state, -1, 0)[1] == 1)
        lags = INNER_LAGS | jnp.where(slow, INNER_SLOW, 0)
        kind = jnp.where(coasting == -1, lags, jnp.where(coasting == 0, INNER_PROMPT, 0))
        return jnp.where(descends, kind, 0).astype(jnp.int32)

    return _or_zero(lambda: jnp.int32(0) if classify.trace().jaxpr.effects else classify())


def _stand_ins(params: optax.Params) -> optax.Params:
    return jax.tree.map(lambda leaf: jnp.zeros((1,) * len(jnp.shape(leaf)), jnp.float32), params)


def _or_zero(probe: Callable[[], jax.Array]) -> jax.Array:
    # An optimizer may need keywords, real shapes or a mapped axis. Real faults show in `update`.
    with contextlib.suppress(Exception):
        return probe()
    return jnp.int32(0)
