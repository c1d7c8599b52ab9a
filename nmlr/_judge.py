"""Turns a held-out value into a decision. Scalars only."""

from typing import Any

import jax
import jax.numpy as jnp

from nmlr import _trees
from nmlr._options import Options
from nmlr._rule import CUT, KEEP, REVERT, Rule, huge
from nmlr._state import DONE, HAS_BEST, NOT_RECOVERING, Ledger, flagged, has

# During a warm-up, a value this close to the best is slow progress and not a blow-up.
_WARMUP_TOLERANCE = 0.01


def open_ledger(scale: float) -> Ledger:
    floats = (jnp.array(value, jnp.result_type(float)) for value in (scale, 0, 0, 0))
    counts = (jnp.array(n, jnp.int32) for n in (KEEP, 0, 0, 0, 0, 0, 0))
    return Ledger(*floats, *counts)


def judge(
    rule: Rule,
    options: Options,
    ledger: Ledger,
    rule_state: Any,
    value: jax.Array,
    warming: jax.Array,
    extras: dict[str, Any],
) -> tuple[Ledger, Any, jax.Array]:
    """Returns the new ledger and rule state, and whether the judged model is the new best."""
    sign = options.sign
    finite, has_best = jnp.isfinite(value), has(ledger, HAS_BEST)
    loss = jnp.where(finite, sign * value, huge(value))
    best = jnp.where(has_best, sign * ledger.best_heldout, loss)
    old_scale = ledger.rate_scale

    decided, action, scale, done = rule.decide(
        rule_state, loss, best, old_scale, **{name: extras[name] for name in rule.extras}
    )
    decided = _trees.cast_like(rule_state, decided)
    action, done = jnp.asarray(action, jnp.int32), jnp.asarray(done, bool)
    scale = jnp.asarray(scale, old_scale.dtype)

    # Whatever the rule says, a non-finite value reverts and lowers the rate.
    scale = jnp.where(finite | (has_best & (scale < old_scale)), scale, old_scale / 2)
    action = jnp.where(finite, action, REVERT)
    done &= has_best

    slow = finite & (loss <= best + _WARMUP_TOLERANCE * jnp.abs(best))
    excused = warming & slow & ((action != KEEP) | done)
    baseline = ~has_best & (finite | (ledger.num_checks == 0))
    restart = baseline | excused
    fresh = _trees.cast_like(rule_state, rule.init(loss))
    action = jnp.where(restart, KEEP, action)
    scale = jnp.where(restart, old_scale, scale)
    at_floor = scale <= options.min_scale
    improved = finite & (action != REVERT) & (loss <= best)

    flags = flagged(ledger.flags, HAS_BEST, has_best | finite)
    flags = flagged(flags, DONE, has(ledger, DONE) | (done & ~restart) | at_floor)
    flags = flagged(flags, NOT_RECOVERING, ~finite & at_floor)
    reference = best if rule.reference is None else rule.reference(rule_state)
    reference = jnp.where(has_best, jnp.asarray(reference, loss.dtype), loss)
    ledger = ledger._replace(
        rate_scale=jnp.where(at_floor, jnp.asarray(options.min_scale, scale.dtype), scale),
        best_heldout=jnp.where(improved, value, ledger.best_heldout),
        last_heldout=value,
        last_reference=jnp.where(has_best, sign * reference, value),
        last_decision=action,
        last_check_step=extras["step"],
        num_checks=ledger.num_checks + 1,
        num_cuts=ledger.num_cuts + (action == CUT).astype(jnp.int32),
        num_reverts=ledger.num_reverts + (action == REVERT).astype(jnp.int32),
        flags=flags,
    )
    return ledger, _trees.select(restart, fresh, decided), improved
