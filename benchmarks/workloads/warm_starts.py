"""Small models that were trained before, and go on with a new optimizer state."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.methods import OPTIMIZERS, warmup_cosine
from benchmarks.workloads import vision
from benchmarks.workloads.base import Batch, Model, Setup, Workload, start_after, three_splits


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


def refit(setup: Setup) -> Workload:
    """A linear model whose loss starts 2% above the noise. It is scored against the true values."""
    rng = np.random.default_rng(0)
    x, truth = rng.normal(size=(40_000, 50)) * np.logspace(0, -0.7, 50), rng.normal(size=50)
    columns = x, x @ truth + rng.normal(0, 0.05, len(x)), x @ truth

    def init(seed: int) -> Model:
        return jnp.array(truth + np.random.default_rng(seed + 1).normal(0, 0.002, 50)), None

    def loss(params: Any, _: None, batch: Batch, key: Any) -> tuple[jax.Array, None]:
        return jnp.mean((batch[0] @ params - batch[1]) ** 2), None

    def error(params: Any, _: None, batch: Batch) -> jax.Array:
        return 1e6 * jnp.mean((batch[0] @ params - batch[2]) ** 2)

    train, heldout, test = three_splits(*(column.astype(np.float32) for column in columns))
    steps = setup.pick(80, 1500, 15_000)
    return Workload(train, heldout, test, init, loss, error, "adam", 32, steps, watched=8192)
