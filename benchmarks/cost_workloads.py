"""The cost of `auto` on the workloads: all steps from one check to the next, averaging included."""

import functools
import statistics
from typing import Any

import jax
import jax.numpy as jnp

import nmlr
from benchmarks import workloads
from benchmarks.cost import interleave, ratio, seconds_of
from benchmarks.methods import METHODS
from benchmarks.training import Trainer
from benchmarks.workloads.base import Setup


def measure(name: str, rounds: int) -> dict[str, Any]:
    workload = workloads.build(name, Setup())
    rate = 10.0 ** (workloads.WORKLOADS[name].centre - 1)
    trainers = {method: Trainer(workload, METHODS[method]) for method in ("constant", "auto")}
    span = between_checks(trainers["auto"], rate)
    seconds = interleave(
        {method: _timer(trainer, rate, span) for method, trainer in trainers.items()}, rounds
    )
    return {
        "workload": name,
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(workload.init(0)[0])),
        "bare ms": f"{1000 * statistics.median(seconds['constant']) / (span[1] - span[0]):.3g}",
        "auto": ratio(seconds["auto"], seconds["constant"]),
    }


def between_checks(trainer: Trainer, rate: float) -> tuple[int, int]:
    """The steps between the last check of the run's first half and the next."""
    carry, inputs = trainer.start(rate, 0)
    step = trainer.steps // 2
    carry = trainer.advance(carry, *inputs, 0, step)
    first = int(nmlr.info(carry[1]).check_step)
    while nmlr.info(carry[1]).check_step == first:
        carry, step = trainer.advance(carry, *inputs, step, step + 1), step + 1
    return first, step - 1


def _timer(trainer: Trainer, rate: float, span: tuple[int, int]) -> Any:
    carry, inputs = trainer.start(rate, 0)
    carry = trainer.advance(carry, *inputs, 0, span[0])

    def timed() -> float:
        fresh = jax.block_until_ready(jax.tree.map(jnp.copy, carry))
        return seconds_of(functools.partial(trainer.advance, fresh, *inputs, *span))

    return timed
