"""The settings of `auto`, and what its phases are told at a check."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nmlr._spread import Corrections, Spread
from nmlr.rules.auto_pacing import Pace
from nmlr.rules.auto_setbacks import Circumstances, Values

HISTORY = 3
LARGEST_SCALE = 2.0**24
_PATIENCE = 4096  # Stands in for a missing budget: in the search, and on a plateau.


def deadline(share: float, total_steps: int | None) -> int:
    return int(share * (total_steps or _PATIENCE))


def room(target: jax.Array | float, size: jax.Array) -> jax.Array:
    """By what factor a size may grow; defined even for a size of zero."""
    return target / jnp.maximum(size, 1e-20)


@dataclasses.dataclass(frozen=True)
class Design:
    """The ingredients, which the benchmarks remove in turn. Times are shares of the budget."""

    search_until: float = 0.3
    search_spread: float = 0.08
    track_until: float = 0.5
    track_spread: float = 0.058
    heed_spread: bool = True
    corrections: Corrections = dataclasses.field(default_factory=Corrections)
    straight_steps: float = 4.0  # About how long momentum keeps the params on a straight line.
    slow_straight_steps: float = 20.0  # The same for much momentum.
    transformer_start: float = 3.0  # On a fresh transformer's spread at the first step.
    excuse_breakouts: bool = True
    excuse_setbacks: bool = True
    climb_until: float = 0.5
    retreat_from: float = 2 / 3
    undo_straying: bool = True
    restart: bool = True
    jump: bool = True
    heed_small_gains: bool = True
    pair: bool = True
    pace: Pace = dataclasses.field(default_factory=Pace)


class Check(NamedTuple):
    values: Values
    mark: jax.Array  # What the value is held against.
    spread: Spread
    scale: jax.Array
    step: jax.Array
    total_steps: int | None
    run: Circumstances

    def before(self, share: float) -> jax.Array:
        """Whether less than this share of the budget is spent."""
        return self.step < deadline(share, self.total_steps)
