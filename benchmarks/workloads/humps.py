"""Small tasks that a model memorises first, so that its held-out loss rises before it falls."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from benchmarks.workloads.base import MLP, Batch, Setup, Workload, classifier, sample
from benchmarks.workloads.setbacks import by_accuracy


class Attention(nn.Module):
    """One transformer layer without norms, read at a further token."""

    symbols: int

    @nn.compact
    def __call__(self, pairs: jax.Array, training: bool = False) -> jax.Array:
        tokens = jnp.pad(pairs, ((0, 0), (0, 1)), constant_values=self.symbols)
        x = nn.Embed(self.symbols + 1, 32)(tokens) + nn.Embed(3, 32)(jnp.arange(3))
        x = x[:, -1] + nn.MultiHeadDotProductAttention(4)(x[:, -1:], x)[:, 0]
        return nn.Dense(self.symbols)(x + MLP((96, 32))(x))


class Embedded(nn.Module):
    symbols: int
    activation: Callable[[jax.Array], jax.Array] = nn.relu

    @nn.compact
    def __call__(self, pairs: jax.Array, training: bool = False) -> jax.Array:
        return MLP((96, self.symbols), self.activation)(nn.Embed(self.symbols, 24)(pairs))


def _table(symbols: int, operation: Callable[[Any, Any], Any]) -> Batch:
    """All pairs of symbols, and the result of each."""
    pairs = np.array(list(itertools.product(range(symbols), repeat=2)), np.int32)
    return pairs, np.asarray(operation(*pairs.T) % symbols, np.int32)


def _task(module: nn.Module, examples: Batch, unseen: int, **settings: Any) -> Workload:
    """Holds out `unseen` examples, and as many for the test."""
    heldout, test, train = zip(
        *(np.split(array, [unseen, 2 * unseen]) for array in sample(examples, None)), strict=True
    )
    return classifier(module, (train, heldout, test), watched=unseen, **settings)


def _in_nats(workload: Workload) -> Workload:
    """The error rate of a model that has generalised is zero, and tells no methods apart."""
    return dataclasses.replace(workload, error=lambda *model: workload.loss(*model, None)[0])


def _sum(setup: Setup, optimizer: str) -> Workload:
    steps = setup.pick(80, 4000, 40_000)
    examples = _table(23, np.add)
    return _task(Embedded(23), examples, 65, optimizer=optimizer, batch_size=128, steps=steps)


def modular_sum(setup: Setup) -> Workload:
    return _in_nats(_sum(setup, "adamw-1"))


def sum_accuracy(setup: Setup) -> Workload:
    return _in_nats(by_accuracy(_sum(setup, "adamw-0.3")))


def sum_attention(setup: Setup) -> Workload:
    settings = {"optimizer": "adamw-1", "batch_size": 64, "steps": setup.pick(80, 4000, 40_000)}
    return _in_nats(_task(Attention(19), _table(19, np.add), 70, **settings))


def difference(setup: Setup) -> Workload:
    pairs, results = _table(29, np.subtract)
    examples = np.eye(29, dtype=np.float32)[pairs], results
    settings = {"optimizer": "adamw-0.3", "batch_size": 128, "steps": setup.pick(80, 3000, 30_000)}
    return _in_nats(_task(MLP((96, 29), jnp.square), examples, 150, **settings))


def parity(setup: Setup) -> Workload:
    bits = np.random.default_rng(0).choice(np.float32([-1, 1]), (1700, 30))
    examples = bits, (bits[:, :3].prod(1) > 0).astype(np.int32)
    settings = {"optimizer": "sgd-decay", "batch_size": 32, "steps": setup.pick(80, 5000, 50_000)}
    return _in_nats(_task(MLP((128, 2)), examples, 500, **settings))


def permutations(setup: Setup) -> Workload:
    """Composes two of the 24 permutations of four things."""
    group = np.array(list(itertools.permutations(range(4))))

    def compose(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        composed = np.take_along_axis(group[first], group[second], 1)
        return (composed[:, None] == group).all(-1).argmax(-1)

    settings = {"optimizer": "adamw-0.3", "batch_size": 64, "steps": setup.pick(80, 5000, 50_000)}
    return _in_nats(_task(Embedded(24, nn.gelu), _table(24, compose), 80, **settings))


def product(setup: Setup) -> Workload:
    settings = {"optimizer": "adamw-1", "batch_size": 96, "steps": setup.pick(80, 3000, 30_000)}
    return _in_nats(_task(Attention(31), _table(31, np.multiply), 150, **settings))
