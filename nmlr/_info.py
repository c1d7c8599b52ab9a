"""Reads a state: diagnostics, the best model, the live model state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nmlr import _locate, _poison, _snapshot, _state, _trees
from nmlr._state import has

_FAULTS = {
    "revert_failed": "the last revert missed the best params; a later link rescales the updates, "
    "or the params were changed outside the optimizer. Make nmlr the last link",
    "upstream_poisoned": "an earlier link of the chain holds NaN or inf, which no revert reaches. "
    "Wrap that link: nmlr.nonmonotone(optax.adam(...))",
    "not_recovering": "the held-out value is not finite even at `min_scale`. Check the held-out "
    "data, and declare BatchNorm statistics with `model_state=`",
    "misplaced": "nmlr is inside optax.MultiSteps or optax.apply_if_finite. Put it outside",
}


class Info(NamedTuple):
    """What the controller did, as scalars. The fields are described in docs/api.md."""

    step: jax.Array
    scale: jax.Array
    value: jax.Array
    best_value: jax.Array
    reference: jax.Array
    decision: jax.Array
    check_step: jax.Array
    checks: jax.Array
    cuts: jax.Array
    reverts: jax.Array
    reverting: jax.Array
    done: jax.Array
    revert_failed: jax.Array
    upstream_poisoned: jax.Array
    not_recovering: jax.Array
    misplaced: jax.Array
    pretrained: jax.Array

    def as_dict(self, prefix: str = "") -> dict[str, Any]:
        """Python numbers for a logger (lists, for a batched state). Not jittable."""
        values = jax.device_get(self)._asdict()
        return {prefix + name: value.tolist() for name, value in values.items()}

    def __str__(self) -> str:
        if isinstance(self.scale, jax.core.Tracer) or jnp.ndim(self.scale):
            return repr(self)
        line = (
            f"step {self.step}: {('keep', 'cut', 'revert')[self.decision]}, "
            f"held-out {self.value:.5g} (best {self.best_value:.5g}), scale {self.scale:.3g}; "
            f"checks {self.checks}, cuts {self.cuts}, reverts {self.reverts}"
        )
        faults = [f"\n{name}: {advice}." for name, advice in _FAULTS.items() if getattr(self, name)]
        marks = [f"; {name}" for name in ("pretrained", "done") if getattr(self, name)]
        return "".join([line, *marks, *faults])


def info(state: Any) -> Info:
    """Diagnostics from any state that holds nmlr's. Jittable, and safe against donation.

    Example:
      >>> import nmlr, optax, jax.numpy as jnp
      >>> tx = nmlr.nonmonotone(optax.sgd(0.1))
      >>> params, state = jnp.ones(2), tx.init(jnp.ones(2))
      >>> for value in (2.0, 1.0, 3.0):
      ...     params, state = tx.check(params, state, value)
      >>> print(nmlr.info(state))
      step 0: revert, held-out 3 (best 1), scale 0.5; checks 3, cuts 0, reverts 1
    """
    own = _locate.locate(state)
    scalars = jax.tree.leaves((own.num_updates, own.envelope))
    upstream = jax.tree.leaves(_locate.upstream(state))
    return _info(own.ledger, upstream, _locate.is_misplaced(state), *scalars)


@jax.jit
def _info(
    packed: _state.PackedLedger,
    upstream: list[Any],
    misplaced: Any,
    step: jax.Array,
    envelope: Any = 1,
) -> Info:
    ledger = packed.unpacked()

    # A scalar may be infinite by design, as the best value of `reduce_on_plateau` is.
    def is_poisoned(leaf: jax.Array) -> jax.Array:
        digest = _poison.digest(leaf)
        return ~jnp.isfinite(digest) if leaf.ndim > step.ndim else jnp.isnan(digest)

    poisoned = _trees.any_leaf(is_poisoned, upstream)
    return _trees.copy(
        Info(
            step=step,
            scale=ledger.rate_scale * envelope,
            value=jnp.where(ledger.num_checks > 0, ledger.last_heldout, jnp.nan),
            best_value=jnp.where(has(ledger, _state.HAS_BEST), ledger.best_heldout, jnp.nan),
            reference=ledger.last_reference,
            decision=ledger.last_decision,
            check_step=ledger.last_check_step,
            checks=ledger.num_checks,
            cuts=ledger.num_cuts,
            reverts=ledger.num_reverts,
            reverting=ledger.revert_steps_left > 0,
            done=has(ledger, _state.DONE),
            revert_failed=has(ledger, _state.REVERT_FAILED),
            upstream_poisoned=jnp.broadcast_to(poisoned, step.shape),
            not_recovering=has(ledger, _state.NOT_RECOVERING),
            misplaced=jnp.broadcast_to(misplaced, step.shape),
            pretrained=_state.traits(ledger).pretrained,
        )
    )


def best_params(state: Any) -> optax.Params:
    """A copy of the best params that no check has reverted; the initial ones before any check."""
    return _trees.copy(_snapshot.fetch(_locate.locate(state).snapshot.best_model[0]))


def best_model_state(state: Any) -> Any:
    """A copy of the model state that goes with `best_params(state)`."""
    return _trees.copy(_snapshot.fetch(_with_model_state(state).snapshot.best_model[1]))


def model_state(state: Any) -> Any:
    """A copy of the model state for the next forward pass; after a revert, the best one."""
    return _trees.copy(_with_model_state(state).live_model_state)


def _with_model_state(state: Any) -> _state.ControllerState:
    own = _locate.locate(state)
    if own.live_model_state is None:
        raise ValueError("`model_state` must be given at construction to be read back, got None.")
    return own
