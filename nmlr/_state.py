"""The optimizer state. It is stored data: a change to these fields needs a migration.
Pickles name the module of each class in it too, so those classes stay where they are.

Field names avoid those that `optax.tree.get` is asked for (`count`, `scale`, `value`, ...).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

type Model = tuple[optax.Params, Any]  # The params and the model state.

# Bits of `Ledger.flags`.
HAS_BEST, DONE, REVERT_FAILED, NOT_RECOVERING = 1, 2, 4, 8
INNER_LAGS, INNER_PROMPT, INNER_SLOW = 16, 32, 512  # Set by `init`, for a rule that heeds momentum.
# Set by the first check, for a rule that heeds the spread.
PRETRAINED, NORMALISED, ADAPTED, TRANSFORMER, WARM = 64, 128, 256, 1024, 2048
# For a rule that evaluates the best model again: a value has changed, or the latest one held.
DATA_VARY, BEST_CONFIRMED = 4096, 8192


class Ledger(NamedTuple):
    """The scalars that checks change. Held-out values keep the user's sign."""

    rate_scale: jax.Array
    best_heldout: jax.Array
    last_heldout: jax.Array
    last_reference: jax.Array
    last_decision: jax.Array
    last_check_step: jax.Array
    num_checks: jax.Array
    num_cuts: jax.Array
    num_reverts: jax.Array
    flags: jax.Array
    revert_steps_left: jax.Array

    def packed(self) -> "PackedLedger":  # noqa: UP037 (GPU images lag behind in Python.)
        return PackedLedger(jnp.stack(self[:4], -1), jnp.stack(self[4:], -1))


class PackedLedger(NamedTuple):
    """A `Ledger` as it is stored: each leaf of a state adds to the dispatch of every step."""

    floats: jax.Array
    integers: jax.Array

    def unpacked(self) -> Ledger:
        # `leaves` takes off the boxes in which NNX keeps arrays.
        return Ledger(*(row[..., i] for row in jax.tree.leaves(self) for i in range(row.shape[-1])))


class Snapshot(NamedTuple):
    """The best checkpoint.

    The inner state is kept as bare leaves, so that `optax.tree.get` finds only the live one.
    """

    best_model: Model
    inner_leaves: tuple[Any, ...]


class ControllerState(NamedTuple):
    """Fields that a configuration does not use are None."""

    num_updates: jax.Array
    ledger: PackedLedger
    rule_state: Any
    inner_state: optax.OptState
    live_model_state: Any
    snapshot: Any  # A `Snapshot`.
    warmup_end: jax.Array | None
    average: Any
    envelope: jax.Array | None


def has(ledger: Ledger, flag: int) -> jax.Array:
    return ledger.flags & flag != 0


class Traits(NamedTuple):
    """What `init` and the checks have found out about the optimizer, the model and the data."""

    slow_momentum: jax.Array
    pretrained: jax.Array
    fresh_transformer: jax.Array
    adapted: jax.Array  # Adapters also count as `pretrained`.
    data_vary: jax.Array


def traits(ledger: Ledger) -> Traits:
    pretrained = has(ledger, PRETRAINED | ADAPTED | WARM)
    fresh_transformer = has(ledger, TRANSFORMER) & ~pretrained
    slow, adapted, vary = (has(ledger, flag) for flag in (INNER_SLOW, ADAPTED, DATA_VARY))
    return Traits(slow, pretrained, fresh_transformer, adapted, vary)


def flagged(flags: jax.Array, flag: int, value: Any) -> jax.Array:
    """`flags`, with one bit set to `value`."""
    return jnp.where(value, flags | flag, flags & ~flag)
