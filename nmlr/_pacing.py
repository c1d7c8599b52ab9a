"""When in-step checks happen, and what they judge."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from nmlr._state import Model


class Average(NamedTuple):
    """The running mean of (params, model state). Samples are counted from the last revert."""

    num_samples: jax.Array
    mean_model: Model


class Sampling(NamedTuple):
    """What one call of `update` does with the running average.

    Attributes:
      due: Whether its params join the average. Those of a check always do.
      weight: Their least share of it.
      push: If they join, this multiple of their lead over the average is added to the updates.
    """

    due: jax.Array
    weight: jax.Array
    push: jax.Array


class Pacing(NamedTuple):
    """Functions of the count of `update` calls.

    Attributes:
      due: Whether this call checks; it is also given the rule's state.
      sampling: With it, checks judge a running average and not the params themselves.
      envelope: A factor on the scale.
      first_scale: The scale before the first check.
    """

    due: Callable[[jax.Array, Any], jax.Array]
    sampling: Callable[[jax.Array], Sampling] | None = None
    envelope: Callable[[jax.Array], jax.Array] | None = None
    first_scale: float = 1.0


def regular(every: int) -> Pacing:
    return Pacing(due=lambda step, _: step % every == 0)
