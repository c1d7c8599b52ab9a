"""Measures a model at a check, tests it for poison, and has its value judged."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nmlr import _devices, _inner, _inputs, _judge, _poison, _reading, _snapshot, _steps
from nmlr._options import Options
from nmlr._pacing import Pacing
from nmlr._reductions import any_element
from nmlr._rule import REVERT, Rule
from nmlr._spread import Corrections
from nmlr._state import ControllerState, Model, PackedLedger, traits


class Outcome(NamedTuple):
    """What a step's checks have decided. Scalars only."""

    ledger: PackedLedger
    rule_state: Any
    save_model: jax.Array
    save_inner_state: jax.Array


class Assessor:
    def __init__(
        self,
        inner: optax.GradientTransformation,
        rule: Rule,
        options: Options,
        pacing: Pacing | None,
    ) -> None:
        self.inner, self.rule, self.options = inner, rule, options
        self.corrections = pacing.corrections if pacing else Corrections()
        # So that an eager check is one dispatch and not hundreds.
        self.compiled = jax.jit(self._assess)

    def __call__(
        self,
        state: ControllerState,
        params: optax.Params,
        model: Model,
        value: jax.Array,
        descent: Any,
    ) -> Outcome:
        """`model` is the one that gave `value`: the average, or `params` with their model state."""
        scale = state.ledger.unpacked().rate_scale
        measured: dict[str, Any] = {}
        if "descent" in self.rule.extras:
            measured["descent"] = scale * _inputs.descent(descent, scale.dtype)
        if "spread" in self.rule.extras:
            mean = state.average.mean_model[0]
            reading = _reading.read(mean, params, self.corrections, state.average.num_samples > 0)
            measured["spread"] = optax.tree.cast(reading, scale.dtype)
        # The rest of the snapshot stays where it is, which may be host memory.
        sound = _snapshot.fetch(state.snapshot.best_model[1])
        state = state._replace(snapshot=None, average=None)
        return self.compiled(state, model, sound, value, measured)

    def _assess(
        self,
        state: ControllerState,
        model: Model,
        sound_model_state: Any,
        value: jax.Array,
        measured: dict[str, Any],
    ) -> Outcome:
        """Judges `value`, which counts as NaN if the model or the optimizer is poisoned."""
        params, model_state = model
        ledger, axis_name = state.ledger.unpacked(), self.options.axis_name
        # In mid-revert the inner state is about to be replaced: it is neither tested nor saved.
        settled = ledger.revert_steps_left == 0
        in_inner_state = _poison.spoilt(state.inner_state, self.inner.init(params))
        poisoned = any_element(
            _poison.nans(model)
            + _poison.spoilt(model_state, sound_model_state)
            + [settled & mask for mask in in_inner_state]
        )
        poisoned = _devices.anywhere(poisoned, axis_name)
        value = jnp.where(poisoned, jnp.nan, value)
        # The first model is saved whatever its value: it may not be the one that `init` saw.
        first = (ledger.num_checks == 0) & ~poisoned
        if state.warmup_end is None:
            warming = state.num_updates < (self.options.warmup or 0)
        else:
            warming = _inner.schedule_step(state.inner_state) < state.warmup_end
        extras = {"step": state.num_updates, **_devices.mean(measured, axis_name)}
        if "spread" in extras:
            reading = extras["spread"]
            ledger, spread = _reading.applicable(reading, ledger)
            extras.update(spread=spread, by_matrix=reading.by_matrix, traits=traits(ledger))
        ledger, rule_state, improved = _judge.judge(
            self.rule, self.options, ledger, state.rule_state, value, warming, extras
        )
        left = jnp.where(
            ledger.last_decision == REVERT, _steps.REVERT_STEPS, ledger.revert_steps_left
        )
        packed = ledger._replace(revert_steps_left=left).packed()
        return Outcome(packed, rule_state, improved | first, (improved | first) & settled)
