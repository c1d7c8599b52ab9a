"""Models whose matrices work at sizes far from He's, or far from each other's."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from benchmarks.data import text
from benchmarks.workloads import continuous, language, phones, vision
from benchmarks.workloads.base import MLP, Setup, Workload, classifier, sample, three_splits

_FREQUENCY = 30


class Sines(nn.Module):
    """SIREN (Sitzmann et al., 2020): small weights, and a large factor inside each sine."""

    widths: Sequence[int]

    @nn.compact
    def __call__(self, x: jax.Array, training: bool = False) -> jax.Array:
        def within(bound: float) -> Callable[..., jax.Array]:
            return lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -bound, bound)

        for index, width in enumerate(self.widths):
            inputs = x.shape[-1]
            bound = (6 / inputs) ** 0.5 / _FREQUENCY if index else 1 / inputs
            x = jnp.sin(_FREQUENCY * x) if index else x
            x = nn.Dense(width, kernel_init=within(bound), bias_init=within(inputs**-0.5))(x)
        return x


class Pairs(nn.Module):
    """Predicts a character from embeddings of the last one and of the last two."""

    width: int

    @nn.compact
    def __call__(self, tokens: jax.Array, training: bool = False) -> jax.Array:
        last = tokens.astype(jnp.int32)
        pair = jnp.pad(last + 1, ((0, 0), (1, 0)))[:, :-1] * text.VOCABULARY + last
        table = nn.Embed(text.VOCABULARY * (text.VOCABULARY + 1), 8)
        x = jnp.concatenate([table(last), table(pair)], -1)
        logits = MLP((self.width, self.width, text.VOCABULARY))(x.reshape(last.size, -1))
        return logits.reshape(*last.shape, -1)


def _redrawn(workload: Workload, change: Callable[[Any], Any]) -> Workload:
    return dataclasses.replace(workload, init=lambda seed: (change(workload.init(seed)[0]), None))


def _with_torch_sizes(workload: Workload) -> Workload:
    """As torch and Equinox draw them: embeddings of size 1, and a third of LeCun's variance."""

    def resized(path: Any, leaf: jax.Array) -> jax.Array:
        return leaf / (leaf.std() if path[-1].key == "embedding" else 3**0.5)

    return _redrawn(workload, lambda params: jax.tree.map_with_path(resized, params))


def _with_multiplier(workload: Workload, factor: float) -> Workload:
    """The same function, from params that are stored `factor` times smaller."""

    def multiplied(score: Callable[..., Any]) -> Callable[..., Any]:
        return lambda params, *rest: score(optax.tree.scale(factor, params), *rest)

    smaller = _redrawn(workload, lambda params: jax.tree.map(lambda x: x / factor, params))
    return dataclasses.replace(
        smaller, loss=multiplied(workload.loss), error=multiplied(workload.error)
    )


def _photo(setup: Setup, depth: int, steps: int) -> Workload:
    """Brightness from the coordinates of a pixel."""
    from sklearn.datasets import load_sample_image  # Slow to import, and few commands need it.

    image = load_sample_image("china.jpg")[:424, :424].reshape(212, 2, 212, 2, 3).mean((1, 3, 4))
    places = np.indices(image.shape, np.float32).reshape(2, -1).T / 106 - 1
    module = Sines((*setup.pick([16], [64] * depth, [256] * depth), 1))
    places, brightness = sample((places, image.ravel()), None)
    workload = continuous.regression(setup, module, places, brightness, "adam")
    return dataclasses.replace(workload, steps=setup.pick(80, steps, 10 * steps))


def sine_photo(setup: Setup) -> Workload:
    return _photo(setup, depth=3, steps=2000)


def sine_short(setup: Setup) -> Workload:
    return _photo(setup, depth=4, steps=400)


def sine_volume(setup: Setup) -> Workload:
    """Whether a point lies inside a gyroid."""
    points = np.random.default_rng(0).uniform(-1, 1, (60_000, 3)).astype(np.float32)
    level = (np.sin(9 * points) * np.cos(9 * np.roll(points, 1, 1))).sum(1)
    inside = (level > 0.3).astype(np.int32)
    width, steps = setup.pick((16, 80), (48, 1500), (256, 15_000))
    module, splits = Sines((width, width, width, 2)), three_splits(points, inside)
    return classifier(module, splits, optimizer="adam", batch_size=128, steps=steps, watched=1024)


def multiplier(setup: Setup) -> Workload:
    steps = setup.pick(80, 2000, 20_000)
    workload = dataclasses.replace(vision.mlp(setup), optimizer="adam", batch_size=64, steps=steps)
    return _with_multiplier(workload, 30)


def speech_multiplier(setup: Setup) -> Workload:
    steps = setup.pick(80, 1500, 15_000)
    workload = dataclasses.replace(phones.relu(setup), optimizer="momentum", steps=steps)
    return _with_multiplier(workload, 10)


def torch_pairs(setup: Setup) -> Workload:
    width, steps = setup.pick((16, 80), (64, 1500), (512, 15_000))
    settings = {"optimizer": "adam", "steps": steps, "watched": 256}
    return _with_torch_sizes(language.language_model(setup, Pairs(width), 8, **settings))


def torch_gru(setup: Setup) -> Workload:
    steps = setup.pick(80, 1500, 15_000)
    return _with_torch_sizes(
        dataclasses.replace(language.gru(setup), optimizer="adam", steps=steps)
    )
