"""Character-level language models, scored in bits per character."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from benchmarks.data import text
from benchmarks.workloads.base import Setup, Workload, classifier, evaluated, sample, start_after


class Transformer(nn.Module):
    width: int
    depth: int
    heads: int = 2

    @nn.compact
    def __call__(self, tokens: jax.Array, training: bool = False) -> jax.Array:
        length = tokens.shape[1]
        x = nn.Embed(text.VOCABULARY, self.width)(tokens)
        x += nn.Embed(length, self.width)(jnp.arange(length))
        mask = jnp.tri(length, dtype=bool)
        for _ in range(self.depth):
            x += nn.MultiHeadDotProductAttention(self.heads)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(self.width)(nn.relu(nn.Dense(2 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(text.VOCABULARY)(nn.LayerNorm()(x))


class Recurrent(nn.Module):
    width: int
    cell: Any = nn.GRUCell

    @nn.compact
    def __call__(self, tokens: jax.Array, training: bool = False) -> jax.Array:
        x = nn.Embed(text.VOCABULARY, self.width)(tokens)
        return nn.Dense(text.VOCABULARY)(nn.RNN(self.cell(self.width))(x))


class NGrams(nn.Module):
    """Adds the embeddings of the last one, two and three characters, hashed into one table."""

    rows: int
    width: int

    @nn.compact
    def __call__(self, tokens: jax.Array, training: bool = False) -> jax.Array:
        table, grams = nn.Embed(self.rows, self.width), [tokens.astype(jnp.int32)]
        for _ in range(2):
            earlier = jnp.pad(grams[-1] + 1, ((0, 0), (1, 0)))[:, :-1]
            grams.append(earlier * text.VOCABULARY + grams[0])
        return nn.Dense(text.VOCABULARY)(table(jnp.stack(grams) % self.rows).sum(0))


def language_model(setup: Setup, module: nn.Module, length: int, **settings: Any) -> Workload:
    windows = text.load(setup.data, length + 1)
    splits = [sample((part[:, :-1], part[:, 1:]), None) for part in windows]
    workload = classifier(module, splits, batch_size=setup.pick(16, 16, 64), **settings)
    nats = evaluated(workload.loss)
    return dataclasses.replace(workload, error=lambda *model: nats(*model) / math.log(2))


def transformer(setup: Setup) -> Workload:
    width, depth, length = setup.pick((8, 1, 8), (32, 2, 16), (256, 6, 128))
    steps, watched = setup.pick((80, 64), (3200, 256), (20_000, 256))
    return language_model(
        setup, Transformer(width, depth), length, optimizer="adamw", steps=steps, watched=watched
    )


def gru(setup: Setup) -> Workload:
    width, length, steps = setup.pick((8, 8, 80), (32, 16, 2400), (512, 128, 20_000))
    return language_model(
        setup, Recurrent(width), length, optimizer="momentum", steps=steps, watched=192
    )


def lstm(setup: Setup) -> Workload:
    width, length, steps = setup.pick((8, 8, 80), (64, 32, 400), (512, 128, 400))
    module = Recurrent(width, nn.OptimizedLSTMCell)
    return language_model(setup, module, length, optimizer="adam", steps=steps, watched=48)


def n_grams(setup: Setup) -> Workload:
    rows, width, steps = setup.pick((257, 8, 80), (4099, 16, 2000), (65_537, 64, 40_000))
    return language_model(setup, NGrams(rows, width), 16, optimizer="sgd", steps=steps, watched=192)


def continued(setup: Setup) -> Workload:
    """More training for a model that has had much of it already, on the same text."""
    trained = dataclasses.replace(gru(setup), steps=setup.pick(20, 12_000, 40_000))
    init, steps = start_after(trained, optax.sgd(1.0)), setup.pick(80, 1000, 10_000)
    return dataclasses.replace(trained, init=init, optimizer="adamw", steps=steps)
