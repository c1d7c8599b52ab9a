"""Shallow transformers, trained from scratch. Some tasks can be solved only by attention."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from benchmarks.workloads import language, normalised
from benchmarks.workloads.base import (
    Batch,
    Setup,
    Workload,
    initializer,
    scored_by_loss,
    three_splits,
)
from benchmarks.workloads.normalised import GLOROT, LECUN, Block

_EXAMPLES, _WIDTH = 56_384, 32
_CROSS_ENTROPY = optax.softmax_cross_entropy_with_integer_labels


class Reader(nn.Module):
    """Two pre-norm layers. It reads a sequence of `symbols` causally, or else a set of vectors."""

    outputs: int
    symbols: int | None = None
    heads: int = 2
    with_mlp: bool = True
    kernel_init: Any = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        init, length, mask = self.kernel_init or LECUN, x.shape[1], None
        if self.symbols is None:
            x = nn.Dense(_WIDTH, kernel_init=init)(x)
        else:
            drawn = self.kernel_init or nn.linear.default_embed_init
            places = nn.Embed(length, _WIDTH, embedding_init=drawn)(jnp.arange(length))
            x = nn.Embed(self.symbols, _WIDTH, embedding_init=drawn)(x) + places
            mask = jnp.tri(length, dtype=bool)
        for _ in range(2):
            x = Block(False, init, self.heads, self.with_mlp)(x, mask)
        return nn.Dense(self.outputs, kernel_init=init)(nn.LayerNorm()(x))


def _answering(
    setup: Setup,
    module: Reader,
    examples: Batch,
    compare: Callable[..., Any],
    *,
    batch_size: int,
    steps: int,
) -> Workload:
    """The answers are those of the last positions. `steps` is for the standard size."""

    def loss(params: Any, _: None, batch: Batch, key: Any) -> tuple[jax.Array, None]:
        inputs, answers = batch
        outputs = jnp.asarray(module.apply({"params": params}, inputs))
        return compare(outputs[:, -answers.shape[1] :], answers).mean(), None

    return scored_by_loss(
        three_splits(*examples),
        initializer(module, examples[0][:1]),
        loss,
        optimizer="adam",
        batch_size=batch_size,
        steps=setup.pick(80, steps, 10 * steps),
        watched=256,
    )


def _prompts(points: np.ndarray, labels: np.ndarray, shown: int) -> np.ndarray:
    """Each point, its label if it is among the first `shown`, and whether it is."""
    visible = np.ones_like(labels[..., :1])
    visible[:, shown:] = 0
    return np.concatenate([points, labels * visible, visible], -1, dtype=np.float32)


def in_context(setup: Setup) -> Workload:
    """Fits a plane to seven points, and gives its height at three more."""
    rng = np.random.default_rng(0)
    points = rng.standard_normal((_EXAMPLES, 10, 2), np.float32)
    heights = points @ rng.standard_normal((_EXAMPLES, 2, 1), np.float32)
    examples = _prompts(points, heights, 7), heights[:, 7:]
    return _answering(setup, Reader(1), examples, optax.squared_error, batch_size=16, steps=1500)


def few_shot(setup: Setup) -> Workload:
    """Sees eight noisy members of three new classes, and classes four more."""
    rng = np.random.default_rng(0)
    classes = rng.integers(3, size=(_EXAMPLES, 12), dtype=np.int32)
    labels = np.eye(3)[classes]
    points = labels @ rng.normal(size=(_EXAMPLES, 3, 4)) + rng.normal(0, 0.3, (_EXAMPLES, 12, 4))
    examples = _prompts(points, labels, 8), classes[:, 8:]
    return _answering(setup, Reader(3), examples, _CROSS_ENTROPY, batch_size=16, steps=2000)


def recall(setup: Setup) -> Workload:
    """Reads four keys with their values, then one key again, and gives its value."""
    rng = np.random.default_rng(0)
    keys = rng.random((_EXAMPLES, 12)).argsort(1)[:, :4]
    values, asked = rng.integers(12, size=keys.shape), rng.integers(4, size=(_EXAMPLES, 1))
    pairs = np.stack([keys, 12 + values], -1).reshape(_EXAMPLES, -1)
    key, value = (np.take_along_axis(part, asked, 1) for part in (keys, values))
    examples = np.hstack([pairs, key]).astype(np.int32), value.astype(np.int32)
    module = Reader(12, symbols=24, heads=1, with_mlp=False)
    return _answering(setup, module, examples, _CROSS_ENTROPY, batch_size=32, steps=2500)


def addition(setup: Setup) -> Workload:
    """Adds two numbers of three digits, lowest digit first. No sum is posed twice."""
    first, second = np.divmod(np.random.default_rng(0).choice(10**6, (_EXAMPLES, 1), False), 1000)
    numbers = (first, 3), (second, 3), (first + second, 4)
    digits = np.hstack([n // 10 ** np.arange(count) % 10 for n, count in numbers]).astype(np.int32)
    module = Reader(10, symbols=10, heads=4, kernel_init=nn.initializers.normal(0.02))
    examples = digits[:, :-1], digits[:, 6:]
    return _answering(setup, module, examples, _CROSS_ENTROPY, batch_size=32, steps=1500)


def speech_layer(setup: Setup) -> Workload:
    return normalised.on_frames(
        setup, (48, 1, 2000), post_norm=True, kernel_init=LECUN, optimizer="adam", batch_size=24
    )


def speech_pre_norm(setup: Setup) -> Workload:
    return normalised.on_frames(
        setup, (40, 2, 1500), post_norm=False, kernel_init=GLOROT, optimizer="adamw", batch_size=32
    )


def image_layers(setup: Setup) -> Workload:
    return normalised.on_strips(setup, (40, 2, 1500), post_norm=True, kernel_init=GLOROT)


def text_layer(setup: Setup) -> Workload:
    width, length, steps = setup.pick((8, 8, 80), (64, 12, 2000), (512, 128, 20_000))
    module = normalised.Decoder(width, depth=1)
    return language.language_model(
        setup, module, length, optimizer="adam", steps=steps, watched=256
    )
