"""The cost of a check, of a whole run, and of the state in memory."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import nmlr
from benchmarks import cost_models
from benchmarks.cost import CONTROLLERS, NEVER, interleave, ratio, seconds_of

STEPS, EVERY = 100, 20


def whole_runs(model: str, rounds: int) -> list[dict[str, str]]:
    """Against a loop that fetches the loss to the host and copies the best model itself."""
    initial, loss, batch = cost_models.build(model, 128, "float32", "jit")
    inner, evaluate = optax.adam(1e-4), jax.jit(loss)
    copy = jax.jit(functools.partial(jax.tree.map, jnp.copy))
    in_step, manual = nmlr.nonmonotone(inner, every=EVERY, heldout_fn=loss), nmlr.nonmonotone(inner)
    check = jax.jit(manual.check, donate_argnums=(0, 1))

    def by_hand(carry: Any, best: Any) -> Any:
        value = float(evaluate(carry[0], batch))
        return carry, (value, copy(carry)) if best is None or value <= best[0] else best

    def timer(tx: Any, at_check: Callable[..., Any], **keywords: Any) -> Callable[[], float]:
        step = jax.jit(
            cost_models.step_function(tx, loss, lambda *_: keywords), donate_argnums=(0, 1)
        )

        def run(carry: Any, best: Any = None) -> Any:
            for index in range(1, STEPS + 1):
                if index == 1 or index % EVERY == 0:
                    carry, best = at_check(carry, best)
                carry = step(*carry, batch)
            return carry

        def timed() -> float:
            carry = jax.block_until_ready((copy(initial), tx.init(initial)))
            return seconds_of(lambda: run(carry))

        timed()
        return timed

    timers = {
        "by hand": timer(inner, by_hand),
        "in the step": timer(in_step, lambda *both: both, heldout_data=batch),
        "tx.check": timer(
            manual, lambda carry, _: (check(*carry, evaluate(carry[0], batch)), None)
        ),
    }
    seconds = interleave(timers, rounds)
    baseline = seconds.pop("by hand")
    row = {"model": model, "by hand, s": f"{statistics.median(baseline):.3g}"}
    return [row | {name: ratio(each, baseline) for name, each in seconds.items()}]


def one_check(model: str, rounds: int) -> list[dict[str, str]]:
    """A step that checks and saves, against an idle step, an evaluation and a snapshot copy."""
    params, loss, batch = cost_models.build(model, 128, "float32", "jit")
    inner, evaluate = optax.adam(1e-5), jax.jit(loss)
    carries = {"copy": (params, inner.init(params))}
    steps: dict[str, Any] = {}
    for name, every in (("idle", NEVER), ("check", 1)):
        tx = nmlr.nonmonotone(inner, every=every, heldout_fn=loss, margin=0)
        step = cost_models.step_function(tx, loss, lambda _, batch: {"heldout_data": batch})
        steps[name] = functools.partial(jax.jit(step, donate_argnums=(0, 1)), batch=batch)
        carries[name] = jax.tree.map(jnp.copy, params), tx.init(params)
    overwrite = jax.jit(
        lambda *both: jax.tree.map(jnp.copy, both[2]), donate_argnums=(0, 1), keep_unused=True
    )
    source = jax.tree.map(jnp.copy, carries["copy"])
    steps["copy"] = lambda *old: overwrite(*old, source)

    def advance(name: str) -> Any:
        carries[name] = steps[name](*carries[name])
        return carries[name][0]

    timers = {
        name: functools.partial(seconds_of, functools.partial(advance, name)) for name in steps
    }
    timers["evaluation"] = functools.partial(seconds_of, lambda: evaluate(source[0], batch))
    seconds = interleave(dict(timers), rounds)
    return [
        {"model": model}
        | {f"{name}, ms": f"{1000 * statistics.median(seconds[name]):.3g}" for name in timers}
    ]


def state_bytes() -> list[dict[str, Any]]:
    """Bytes of optimizer state for each float32 parameter, on the device and the host."""
    params = jnp.zeros(1_000_000)
    rows = []
    for name in ("bare", "nonmonotone", "params only", "offload", "auto"):
        row = {"controller": name}
        for optimizer, inner in (("sgd", optax.sgd(1.0)), ("adam", optax.adam(1.0))):
            tx = inner if name == "bare" else CONTROLLERS[name](inner, heldout_fn=jnp.sum)
            leaves = jax.tree.leaves(tx.init(params))
            host = sum(leaf.nbytes for leaf in leaves if "host" in leaf.sharding.memory_kind)
            device = sum(leaf.nbytes for leaf in leaves) - host
            row[optimizer] = f"{device / params.size:.0f}" + (
                f" + {host / params.size:.0f} host" if host else ""
            )
        rows.append(row)
    return rows
