"""Small tasks that a model memorises first, so that its held-out loss rises before it falls."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from benchmarks.workloads.base import (
    MLP,
    Batch,
    Setup,
    Workload,
    by_accuracy,
    classifier,
    evaluated,
    sample,
)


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


def _task(
    setup: Setup,
    module: nn.Module,
    examples: Batch,
    *,
    unseen: int,
    steps: int,
    checks_accuracy: bool = False,
    **settings: Any,
) -> Workload:
    """Holds out `unseen` examples, and as many for the test. `steps` is for the standard size."""
    heldout, test, train = zip(
        *(np.split(array, [unseen, 2 * unseen]) for array in sample(examples, None)), strict=True
    )
    steps = setup.pick(80, steps, 10 * steps)
    workload = classifier(module, (train, heldout, test), steps=steps, watched=unseen, **settings)
    if checks_accuracy:
        workload = by_accuracy(workload)
    # The error rate of a model that has generalised is zero, and tells no methods apart.
    return dataclasses.replace(workload, error=evaluated(workload.loss))


def modular_sum(setup: Setup) -> Workload:
    return _task(
        setup,
        Embedded(23),
        _table(23, np.add),
        optimizer="adamw-1",
        batch_size=128,
        steps=4000,
        unseen=65,
    )


def sum_accuracy(setup: Setup) -> Workload:
    return _task(
        setup,
        Embedded(23),
        _table(23, np.add),
        optimizer="adamw-0.3",
        batch_size=128,
        steps=4000,
        unseen=65,
        checks_accuracy=True,
    )


def sum_attention(setup: Setup) -> Workload:
    return _task(
        setup,
        Attention(19),
        _table(19, np.add),
        optimizer="adamw-1",
        batch_size=64,
        steps=4000,
        unseen=70,
    )


def difference(setup: Setup) -> Workload:
    pairs, results = _table(29, np.subtract)
    examples = np.eye(29, dtype=np.float32)[pairs], results
    return _task(
        setup,
        MLP((96, 29), jnp.square),
        examples,
        optimizer="adamw-0.3",
        batch_size=128,
        steps=3000,
        unseen=150,
    )


def parity(setup: Setup) -> Workload:
    bits = np.random.default_rng(0).choice(np.float32([-1, 1]), (1700, 30))
    examples = bits, (bits[:, :3].prod(1) > 0).astype(np.int32)
    return _task(
        setup, MLP((128, 2)), examples, optimizer="sgd-decay", batch_size=32, steps=5000, unseen=500
    )


def permutations(setup: Setup) -> Workload:
    """Composes two of the 24 permutations of four things."""
    group = np.array(list(itertools.permutations(range(4))))

    def compose(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        composed = np.take_along_axis(group[first], group[second], 1)
        return (composed[:, None] == group).all(-1).argmax(-1)

    return _task(
        setup,
        Embedded(24, nn.gelu),
        _table(24, compose),
        optimizer="adamw-0.3",
        batch_size=64,
        steps=5000,
        unseen=80,
    )


def product(setup: Setup) -> Workload:
    return _task(
        setup,
        Attention(31),
        _table(31, np.multiply),
        optimizer="adamw-1",
        batch_size=96,
        steps=3000,
        unseen=150,
    )
