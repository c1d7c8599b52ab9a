"""Image classification."""

import dataclasses
import functools

import jax
import numpy as np
import optax
from flax import linen as nn

from benchmarks.data import images
from benchmarks.workloads.base import (
    MLP,
    Batch,
    Model,
    Setup,
    Workload,
    classifier,
    pretrained,
    sample,
)


class CNN(nn.Module):
    channels: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array, training: bool = False) -> jax.Array:
        x = x[..., None]
        for channels in self.channels:
            x = nn.Conv(channels, (3, 3), strides=2, use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not training, momentum=0.9)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


class Mixer(nn.Module):
    """An MLP-Mixer whose patches are the rows of the image."""

    width: int
    depth: int

    @nn.compact
    def __call__(self, x: jax.Array, training: bool = False) -> jax.Array:
        x = nn.Dense(self.width)(x)
        for _ in range(self.depth):
            columns = nn.relu(nn.Dense(self.width)(nn.LayerNorm()(x).mT))
            x += nn.Dense(x.shape[1])(columns).mT
            x += nn.Dense(self.width)(nn.relu(nn.Dense(2 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(10, kernel_init=nn.initializers.zeros)(nn.LayerNorm()(x).mean(1))


def fashion(setup: Setup, shrink: bool = False) -> list[Batch]:
    """With `shrink`, 2 x 2 pixels are averaged, except at full size."""
    splits = [sample(split, setup.pick(512, None, None)) for split in images.load(setup.data)]
    if not shrink or setup.size == "full":
        return splits
    return [(sum(x[:, i::2, j::2] for i in (0, 1) for j in (0, 1)) / 4, y) for x, y in splits]


def mlp(setup: Setup) -> Workload:
    module = MLP((*setup.pick((16,), (128, 64), (512, 256)), 10))
    steps, watched = setup.pick((80, 256), (6400, 2048), (20_000, 10_000))
    splits = fashion(setup, shrink=True)
    return classifier(
        module, splits, optimizer="momentum", batch_size=128, steps=steps, watched=watched
    )


def cnn(setup: Setup) -> Workload:
    module = CNN(setup.pick((4,), (8, 16), (32, 64, 128)))
    steps, watched = setup.pick((80, 256), (1600, 768), (40_000, 10_000))
    splits = fashion(setup, shrink=True)
    return classifier(
        module, splits, optimizer="momentum", batch_size=64, steps=steps, watched=watched
    )


def mixer(setup: Setup) -> Workload:
    width, depth, steps = setup.pick((8, 1, 80), (16, 2, 2400), (256, 8, 40_000))
    splits = fashion(setup, shrink=True)
    return classifier(
        Mixer(width, depth), splits, optimizer="adam", batch_size=32, steps=steps, watched=384
    )


def short_run(setup: Setup) -> Workload:
    module = MLP((setup.pick(16, 128, 512), 10), nn.gelu)
    steps = setup.pick(80, 300, 300)
    splits = fashion(setup, shrink=True)
    return classifier(module, splits, optimizer="adam", batch_size=256, steps=steps, watched=512)


def fine_tuning(setup: Setup) -> Workload:
    """A network that was trained on centred images adapts to shifted ones."""
    module = MLP((*setup.pick((16,), (128, 128), (512, 512)), 10))
    splits = fashion(setup, shrink=True)
    task = functools.partial(classifier, module, optimizer="adamw", batch_size=128, watched=768)
    source, tx = task(splits, steps=setup.pick(80, 4000, 40_000)), optax.sgd(0.1)

    @functools.cache
    def init(seed: int) -> Model:
        return pretrained(source, source.init(seed), tx, seed)

    shifted = [(np.roll(x, 1, axis=2), y) for x, y in splits]
    return dataclasses.replace(task(shifted, steps=setup.pick(80, 600, 4000)), init=init)


def study(activation: str, optimizer: str, inputs: str, setup: Setup) -> Workload:
    """One cell of the study of fixed, decayed and plateau rates."""
    splits = fashion(setup, shrink=True)
    if inputs == "standardised":
        mean, deviation = splits[0][0].mean(), splits[0][0].std()
        splits = [((x - mean) / deviation, y) for x, y in splits]
    module = MLP((*setup.pick((16,), (32, 32), (64, 32)), 10), getattr(nn, activation))
    steps, watched = setup.pick((80, 256), (6000, 1024), (200 * 390, 10_000))
    return classifier(
        module, splits, optimizer=optimizer, batch_size=128, steps=steps, watched=watched
    )


def digits(setup: Setup) -> Workload:
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    x, y = sample((pixels.astype(np.float32) / 16, labels.astype(np.int32)), None)
    splits = [(x[part], y[part]) for part in (slice(700, None), slice(300), slice(300, 700))]
    return classifier(
        MLP((64, 10)), splits, optimizer="sgd", batch_size=32, steps=1200, watched=300
    )
