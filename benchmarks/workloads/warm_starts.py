"""Small models that were trained before, and go on with a new optimizer state."""

import dataclasses
from collections.abc import Callable

import numpy as np

from benchmarks.methods import OPTIMIZERS, warmup_cosine
from benchmarks.workloads import vision
from benchmarks.workloads.base import Model, Setup, Workload, start_after


def resumed(
    build: Callable[[Setup], Workload], rate: float, before: int, steps: int, setup: Setup
) -> Workload:
    """A workload for `steps` more, after a cosine schedule of `before` that peaks at `rate`."""
    workload = build(setup)
    stage = dataclasses.replace(workload, steps=setup.pick(20, before, 10 * before))
    tx = OPTIMIZERS[stage.optimizer](lambda step: rate * warmup_cosine(step, stage.steps))
    steps = setup.pick(80, steps, 10 * steps)
    return dataclasses.replace(workload, init=start_after(stage, tx), steps=steps)


def _adapting(
    setup: Setup, change: Callable[[np.ndarray], np.ndarray], steps: int, examples: int | None
) -> Workload:
    """A well-trained classifier meets changed images, and trains on this many."""
    source = dataclasses.replace(vision.mlp(setup), optimizer="adam")
    train, heldout, test = ((change(x), y) for x, y in (source.train, source.heldout, source.test))
    return dataclasses.replace(
        resumed(lambda _: source, 2e-3, 6000, steps, setup),
        train=tuple(array[:examples] for array in train),
        heldout=heldout,
        test=test,
    )


def _shift(images: np.ndarray) -> np.ndarray:
    return np.roll(images, 1, axis=2)


def shifted(setup: Setup) -> Workload:
    return _adapting(setup, _shift, 1000, None)


def few_shifted(setup: Setup) -> Workload:
    return _adapting(setup, _shift, 400, 1000)


def new_head(setup: Setup) -> Workload:
    workload, fresh = _adapting(setup, lambda images: images, 400, 500), vision.mlp(setup).init

    def init(seed: int) -> Model:
        return {**workload.init(seed)[0], "output": fresh(seed + 1000)[0]["output"]}, None

    return dataclasses.replace(workload, init=init)


def grainy(setup: Setup) -> Workload:
    rng = np.random.default_rng(0)

    def with_grain(images: np.ndarray) -> np.ndarray:
        return images + 0.2 * rng.standard_normal(images.shape, np.float32)

    return _adapting(setup, with_grain, 600, 5000)


def upside_down(setup: Setup) -> Workload:
    return _adapting(setup, lambda images: images[:, ::-1], 800, 10_000)
