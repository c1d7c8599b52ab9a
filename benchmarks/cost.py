"""The cost of a step, interleaved with the bare optimizer and `reduce_on_plateau`."""

import dataclasses
import functools
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import nmlr
from benchmarks import cost_models
from benchmarks.methods import OPTIMIZERS
from nmlr.rules.auto import designed
from nmlr.rules.auto_design import Design
from nmlr.rules.auto_pacing import Pace

NEVER = 10**9
SAMPLE_SECONDS = 0.01


def _in_step(factory: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return functools.partial(factory, every=NEVER, **options)


def _idle_branches(count: int, inner: Any, **_: Any) -> Any:
    """`inner`, beside `count` branches in a row that are never taken and touch no params."""

    def update(updates: Any, state: jax.Array, params: Any = None) -> tuple[Any, jax.Array]:
        for _ in range(count):
            # A sort, since XLA would turn a branch around less into a select.
            state = jax.lax.cond(state[0] > 0, jnp.sort, lambda same: same, state)
        return updates, state

    return optax.chain(inner, optax.GradientTransformation(lambda _: jnp.zeros(8), update))


CONTROLLERS: dict[str, Callable[..., Any]] = {
    "nonmonotone": _in_step(nmlr.nonmonotone),
    "last link": lambda inner, **options: optax.chain(
        inner, nmlr.nonmonotone(every=NEVER, **options)
    ),
    "tx.check": lambda inner, heldout_fn, **options: nmlr.nonmonotone(inner, **options),
    "newbob": _in_step(nmlr.newbob),
    "plateau": _in_step(nmlr.plateau),
    "auto": functools.partial(nmlr.auto, total_steps=NEVER),
    # The step of a short run, without the checks and samples that a real one has so close together.
    "auto, cautious": functools.partial(
        designed, Design(pace=Pace(caution_within=NEVER)), total_steps=NEVER
    ),
    "armijo": _in_step(nmlr.nonmonotone, armijo=1e-4),
    "params only": _in_step(nmlr.nonmonotone, snapshot="params"),
    "offload": _in_step(nmlr.nonmonotone, offload=True),
    "flattened": lambda inner, **options: CONTROLLERS["nonmonotone"](
        optax.flatten(inner), **options
    ),
    "auto, flattened": lambda inner, **options: CONTROLLERS["auto"](
        optax.flatten(inner), **options
    ),
    "optax.flatten alone": lambda inner, **_: optax.flatten(inner),
    "1 idle cond": functools.partial(_idle_branches, 1),
    "4 idle conds": functools.partial(_idle_branches, 4),
}


@dataclasses.dataclass(frozen=True)
class Case:
    model: str = "ebn50"
    batch: int = 32
    optimizer: str = "adam"
    mode: str = "jit"
    dtype: str = "float32"
    controllers: tuple[str, ...] = ("nonmonotone",)


SUITES = {
    "quick": [Case("1k")],
    "core": [
        Case(
            batch=batch,
            optimizer=optimizer,
            controllers=("nonmonotone", "last link", "tx.check", "auto", "auto, cautious"),
        )
        for optimizer in ("sgd", "adam")
        for batch in (32, 256)
    ],
    "options": [
        Case(
            optimizer=optimizer,
            controllers=("newbob", "plateau", "armijo", "params only", "offload"),
        )
        for optimizer in ("sgd", "adam")
    ],
    "sizes": [
        Case("1k", controllers=("nonmonotone", "auto")),
        Case("100k", controllers=("nonmonotone", "params only", "auto")),
        Case("100k", 256, controllers=("nonmonotone", "auto")),
        Case("transformer", 8, controllers=("nonmonotone", "params only", "tx.check", "auto")),
        Case("swb300", 250, "sgd"),
        Case("swb300 x 10", 32, "sgd"),
    ],
    "leaves": [
        Case(model, batch, controllers=("flattened", "auto, flattened", "optax.flatten alone"))
        for model, batch in (("1k", 32), ("100k", 32), ("transformer", 8))
    ],
    "modes": [
        *(Case("2M", 128, mode=mode) for mode in ("jit", "no donation", "scan", "vmap", "nnx")),
        Case("2M", 128, dtype="bfloat16"),
        Case("100k", mode="eager", controllers=("nonmonotone", "auto")),
        Case("2M equinox", 128),
        Case("100k", mode="scan"),
    ],
    "devices": [Case("2M", 128, mode=mode) for mode in ("pmap", "sharded")],
    "branches": [Case(batch=256, controllers=("1 idle cond", "4 idle conds"))],
    "batches": [
        Case("swb300", batch, controllers=("nonmonotone", "tx.check", "auto"))
        for batch in (2048, 16384)
    ],
}


def seconds_of(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


class Contender:
    """One optimizer's compiled step, and its timings."""

    def __init__(self, case: Case, make_tx: Callable[..., Any], keyword: str | None) -> None:
        params, loss, batch = cost_models.build(case.model, case.batch, case.dtype, case.mode)
        axis = {"axis_name": "data"} if case.mode == "pmap" else {}
        tx = make_tx(OPTIMIZERS[case.optimizer](1e-4), heldout_fn=loss, **axis)

        def keywords(value: jax.Array, batch: Any) -> dict[str, Any]:
            return {} if keyword is None else {keyword: value if keyword == "value" else batch}

        self.step, self.carry = cost_models.MODES[case.mode](tx, params, loss, keywords, batch)
        self.compile_seconds = self.time(1)
        self.parameters = sum(leaf.size for leaf in jax.tree.leaves(params))
        self.time(2)

    def time(self, steps: int) -> float:
        def advance() -> Any:
            for _ in range(steps):
                self.carry = self.step(*self.carry)
            return self.carry[0]  # To wait for each leaf of the state would time the waiting.

        return seconds_of(advance) / steps

    def scratch_bytes(self) -> float:
        jitted: Any = self.step.func
        lowered = jitted.lower(*self.carry, **self.step.keywords)
        return lowered.compile().memory_analysis().temp_size_in_bytes


def interleave(timers: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each timer once a round, in a new order, so that drift and position favour none."""
    order, seconds = random.Random(0), dict[str, list[float]]()
    for _ in range(rounds):
        for name in order.sample(list(timers), len(timers)):
            seconds.setdefault(name, []).append(timers[name]())
    return seconds


def ratio(seconds: list[float], baseline: list[float]) -> str:
    """The median of the ratios within rounds, and their quartiles."""
    low, middle, high = statistics.quantiles(
        [a / b for a, b in zip(seconds, baseline, strict=True)]
    )
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def measure(case: Case, rounds: int) -> list[dict[str, Any]]:
    def with_plateau(inner: Any, **_: Any) -> Any:
        return optax.chain(inner, optax.contrib.reduce_on_plateau(accumulation_size=NEVER))

    contenders = {
        "bare": Contender(case, lambda inner, **_: inner, None),
        "peer": Contender(case, with_plateau, "value"),
        **{
            name: Contender(case, CONTROLLERS[name], None if name == "tx.check" else "heldout_data")
            for name in case.controllers
        },
    }
    bare = contenders["bare"]
    params, loss, batch = cost_models.build(case.model, case.batch, case.dtype, case.mode)
    compile_seconds = bare.compile_seconds + seconds_of(lambda: jax.jit(loss)(params, batch))
    steps = max(2, round(SAMPLE_SECONDS / bare.time(2)))
    timers = {name: functools.partial(each.time, steps) for name, each in contenders.items()}
    seconds = interleave(dict(timers), rounds)
    copy_bytes = bare.parameters * jnp.dtype(case.dtype).itemsize

    def extra_scratch(name: str) -> str:
        if case.mode != "jit":
            return "-"
        return f"{(contenders[name].scratch_bytes() - bare.scratch_bytes()) / copy_bytes:.2f}"

    return [
        {
            "model": case.model,
            "step": f"{case.optimizer}, batch {case.batch}, {case.mode}, {case.dtype}",
            "bare ms": f"{1000 * statistics.median(seconds['bare']):.3g}",
            "controller": name,
            "time": ratio(seconds[name], seconds["bare"]),
            "reduce_on_plateau": ratio(seconds["peer"], seconds["bare"]),
            "scratch": extra_scratch(name),
            "compile": f"{contenders[name].compile_seconds / compile_seconds:.1f}",
        }
        for name in case.controllers
    ]
