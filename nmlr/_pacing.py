"""When in-step checks happen, what they judge, and how the steps between them are shaped."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from nmlr._spread import Corrections
from nmlr._state import Ledger, Model
from nmlr._tempering import Tempering


class Average(NamedTuple):
    """The running mean of (params, model state). Samples are counted from the last revert."""

    num_samples: jax.Array
    mean_model: Model


class Sampling(NamedTuple):
    """How the running average is kept, by the count of `update` calls.

    Attributes:
      due: Whether this call's params join the average. Those of a check always do.
      weights: If they join: their least share of it, and the push, which is the multiple of their
        lead over it that is added to the updates. It is also given the ledger, for what is known
        of the inner momentum, and the rule's state.
    """

    due: Callable[[jax.Array], jax.Array]
    weights: Callable[[jax.Array, Ledger, Any], tuple[jax.Array, jax.Array]]


class Pacing(NamedTuple):
    """Functions of the count of `update` calls.

    Attributes:
      due: Whether this call checks; it is also given the rule's state.
      sampling: With it, checks judge a running average and not the params themselves.
      tempering: See `Tempering`.
      envelope: A factor on the scale; it is also given the ledger and the rule's state.
      first_scale: The scale before the first check.
      heeds_momentum: Whether `init` finds out if the inner optimizer has any.
      corrections: To the spread, for a rule that asks for it.
      map_values: Applies a function to the held-out values in the rule's state. With it, the
        held-out data may change from check to check.
    """

    due: Callable[[jax.Array, Any], jax.Array]
    sampling: Sampling | None = None
    tempering: Tempering | None = None
    envelope: Callable[[jax.Array, Ledger, Any], jax.Array] | None = None
    first_scale: float = 1.0
    heeds_momentum: bool = False
    corrections: Corrections = Corrections()
    map_values: Callable[[Callable[[jax.Array], jax.Array], Any], Any] | None = None


def regular(every: int) -> Pacing:
    return Pacing(due=lambda step, _: step % every == 0)
