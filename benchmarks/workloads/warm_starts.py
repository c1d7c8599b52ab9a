"""Small models that were trained before, and go on with a new optimizer state."""

import dataclasses
from collections.abc import Callable

import numpy as np

from benchmarks.methods import OPTIMIZERS, warmup_cosine
from benchmarks.workloads import vision
from benchmarks.workloads.base import Model, Setup, Workload, start_after


def resumed(workload: Workload, rate: float, before: int, steps: int, setup: Setup) -> Workload:
    """`workload` for `steps` more, after a cosine schedule of `before` that peaks at `rate`."""
    stage = dataclasses.replace(workload, steps=setup.pick(20, before, 10 * before))
    tx = OPTIMIZERS[stage.optimizer](lambda step: rate * warmup_cosine(step, stage.steps))
    steps = setup.pick(80, steps, 10 * steps)
    return dataclasses.replace(workload, init=start_after(stage, tx), steps=steps)


def _adapting(
    source: Workload,
    change: Callable[[np.ndarray], np.ndarray],
    steps: int,
    examples: int | None,
    setup: Setup,
) -> Workload:
    """A well-trained classifier meets changed images, and trains on this many."""
    train, heldout, test = ((change(x), y) for x, y in (source.train, source.heldout, source.test))
    return dataclasses.replace(
        resumed(dataclasses.replace(source, optimizer="adam"), 2e-3, 6000, steps, setup),
        train=tuple(array[:examples] for array in train),
        heldout=heldout,
        test=test,
    )


def _shift(images: np.ndarray) -> np.ndarray:
    return np.roll(images, 1, axis=2)


def shifted(setup: Setup) -> Workload:
    return _adapting(vision.mlp(setup), _shift, 1000, None, setup)


def few_shifted(setup: Setup) -> Workload:
    return _adapting(vision.mlp(setup), _shift, 400, 1000, setup)


def new_head(setup: Setup) -> Workload:
    source = vision.mlp(setup)
    workload = _adapting(source, lambda images: images, 400, 500, setup)

    def init(seed: int) -> Model:
        return {**workload.init(seed)[0], "output": source.init(seed + 1000)[0]["output"]}, None

    return dataclasses.replace(workload, init=init)


def grainy(setup: Setup) -> Workload:
    rng = np.random.default_rng(0)

    def with_grain(images: np.ndarray) -> np.ndarray:
        return images + 0.2 * rng.standard_normal(images.shape, np.float32)

    return _adapting(vision.mlp(setup), with_grain, 600, 5000, setup)


def upside_down(setup: Setup) -> Workload:
    return _adapting(vision.mlp(setup), lambda images: images[:, ::-1], 800, 10_000, setup)
