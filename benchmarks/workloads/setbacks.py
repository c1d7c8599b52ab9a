"""Held-out values that get worse at first, or by chance, at any rate."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from benchmarks.workloads import normalised, phones, vision
from benchmarks.workloads.base import MLP, Batch, Setup, Workload, by_accuracy, classifier

_SHIRT = 6


class ResNet(nn.Module):
    """Dense residual blocks with BatchNorm, whose first statistics are far from the true ones."""

    width: int
    blocks: int
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, training: bool = False) -> jax.Array:
        def layer(x: jax.Array) -> jax.Array:
            x = nn.Dense(self.width, use_bias=False, kernel_init=nn.initializers.he_normal())(x)
            return nn.BatchNorm(use_running_average=not training, momentum=0.9)(x)

        x = nn.relu(layer(x.reshape(len(x), -1)))
        for _ in range(self.blocks):
            x = nn.relu(x + layer(nn.relu(layer(x))))
        return nn.Dense(self.classes)(x)


def _resnet(setup: Setup, splits: list[Batch], classes: int, optimizer: str) -> Workload:
    width, blocks, steps = setup.pick((8, 1, 80), (48, 5, 1000), (512, 16, 40_000))
    module = ResNet(width, blocks, classes)
    return classifier(module, splits, optimizer=optimizer, batch_size=48, steps=steps, watched=512)


def _mlp(setup: Setup, classes: int) -> MLP:
    return MLP((*setup.pick((16,), (64, 32), (512, 256)), classes))


def _small(setup: Setup, module: MLP, splits: list[Batch], optimizer: str) -> Workload:
    steps = setup.pick(80, 2000, 20_000)
    return classifier(module, splits, optimizer=optimizer, batch_size=64, steps=steps, watched=1024)


def _skewed(splits: list[Batch], common: int) -> list[Batch]:
    """In the training split, classes from `common` on are twenty times rarer."""
    (x, y), *others = splits
    kept = (y < common) | (np.random.default_rng(0).uniform(size=len(y)) < 0.05)
    return [(x[kept], y[kept]), *others]


def _by_f1(setup: Setup, splits: list[Batch], wanted: int, optimizer: str) -> Workload:
    """Finds one class among the rest. The error is 100 less the F1 score in percent."""
    module = _mlp(setup, 2)

    def error(params: Any, _: None, batch: Batch) -> jax.Array:
        x, truth = batch
        found = jnp.asarray(module.apply({"params": params}, x)).argmax(-1)
        return 100 - 200 * (found * truth).sum() / jnp.maximum(1, found.sum() + truth.sum())

    splits = [(x, (y == wanted).astype(np.int32)) for x, y in splits]
    return by_accuracy(dataclasses.replace(_small(setup, module, splits, optimizer), error=error))


def resnet(setup: Setup) -> Workload:
    return _resnet(setup, vision.fashion(setup, shrink=True), 10, "momentum")


def accuracy(setup: Setup) -> Workload:
    return by_accuracy(_small(setup, _mlp(setup, 10), vision.fashion(setup, shrink=True), "adam"))


def f1(setup: Setup) -> Workload:
    return _by_f1(setup, vision.fashion(setup, shrink=True), _SHIRT, "adam")


def rare_classes(setup: Setup) -> Workload:
    splits = _skewed(vision.fashion(setup, shrink=True), 3)
    return _small(setup, _mlp(setup, 10), splits, "momentum")


def speech_resnet(setup: Setup) -> Workload:
    return _resnet(setup, *phones.all_frames(setup), "adam")


def tower_accuracy(setup: Setup) -> Workload:
    return by_accuracy(normalised.tower(setup))


def speech_f1(setup: Setup) -> Workload:
    splits, _ = phones.all_frames(setup)
    second_commonest = int(np.argsort(np.bincount(splits[0][1]))[-2])
    return _by_f1(setup, splits, second_commonest, "momentum")
