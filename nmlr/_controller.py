"""The public controller: a rule and an optimizer, as an optax transformation."""

from collections.abc import Callable
from typing import Any

import optax

from nmlr import _inputs, _options
from nmlr._engine import Engine
from nmlr._options import Options
from nmlr._pacing import Pacing, regular
from nmlr._rule import Rule


class Controller(optax.GradientTransformationExtraArgs):
    """An optax transformation with one more function, `check`."""

    @property
    def check(self) -> Callable[..., tuple[optax.Params, Any]]:
        """`(params, state, value) -> (params, state)`: judges a held-out value of your own."""
        # Reached through `update`, so that it outlives a trip through a pytree.
        return self.update.__self__.check  # type: ignore[attr-defined]


def control(inner: optax.GradientTransformation | None, rule: Rule, **options: Any) -> Controller:
    """Scales the updates of `inner` as `rule` decides, and reverts when it says so.

    Args:
      inner: The optimizer to wrap, or None to be the last link of a chain.
      rule: See `nmlr.Rule`.
      **options: The options that every nmlr rule takes:

        every: Check at the first `update` and at each `every`-th. Without it, report values
          with `tx.check`.
        heldout_fn: `(params[, model_state][, heldout_data]) -> scalar`, here or per `update`.
        axis_name: The `pmap` or `shard_map` axis, or axes, to average the value over; `()` if
          each device trains a model of its own.
        mode: `"min"` for a loss, `"max"` for a score.
        min_scale: The scale's floor, at which `done` turns true.
        warmup: Steps during which slow progress causes no cut. By default, until the inner
          optimizer's schedule peaks.
        model_state: The initial non-trained state, such as BatchNorm statistics. The optimizer
          state then carries it: see `nmlr.model_state`.
        snapshot: `"full"`, or `"params"` to save memory and restart the inner state at a revert.
        offload: Keep the snapshot in host memory.

    Example:
      >>> import nmlr, optax, jax.numpy as jnp
      >>> def decide(state, value, best, scale):
      ...     worse = value > best
      ...     action = jnp.where(worse, nmlr.REVERT, nmlr.KEEP)
      ...     return state, action, jnp.where(worse, scale / 4, scale), False
      >>> tx = nmlr.control(optax.sgd(0.1), nmlr.Rule(init=lambda baseline: (), decide=decide))
      >>> params, state = tx.check(jnp.ones(2), tx.init(jnp.ones(2)), 1.0)
      >>> params, state = tx.check(params + 5, state, 2.0)
      >>> print(params, nmlr.info(state).scale)
      [1. 1.] 0.25
    """
    parsed = _options.parse(options)
    if parsed.every is None and parsed.heldout_fn is not None:
        raise ValueError(_inputs.NEVER_CALLED)
    return build(inner, rule, parsed, None if parsed.every is None else regular(parsed.every))


def build(
    inner: optax.GradientTransformation | None, rule: Rule, options: Options, pacing: Pacing | None
) -> Controller:
    engine = Engine(inner, rule, options, pacing)
    return Controller(engine.init, engine.update)
