"""Networks with normalisation layers, from the initial weights that their users commonly draw."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from benchmarks.data import speech, text
from benchmarks.workloads import language, phones, vision
from benchmarks.workloads.base import Setup, Workload, classifier

LECUN, GLOROT = nn.initializers.lecun_normal(), nn.initializers.glorot_uniform()


class Block(nn.Module):
    """A transformer layer that normalises after each sum, or else before each branch."""

    post_norm: bool
    kernel_init: Any = LECUN
    heads: int = 2
    with_mlp: bool = True

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        width, dense = x.shape[-1], functools.partial(nn.Dense, kernel_init=self.kernel_init)
        attention = nn.MultiHeadDotProductAttention(self.heads, kernel_init=self.kernel_init)
        branches: list[Any] = [functools.partial(attention, mask=mask)]
        if self.with_mlp:
            branches.append(nn.Sequential([dense(2 * width), nn.relu, dense(width)]))
        for branch in branches:
            x = nn.LayerNorm()(x + branch(x)) if self.post_norm else x + branch(nn.LayerNorm()(x))
        return x


class Decoder(nn.Module):
    width: int
    depth: int

    @nn.compact
    def __call__(self, tokens: jax.Array, training: bool = False) -> jax.Array:
        length = tokens.shape[1]
        places = nn.Embed(length, self.width)(jnp.arange(length))
        x = nn.LayerNorm()(nn.Embed(text.VOCABULARY, self.width)(tokens) + places)
        for _ in range(self.depth):
            x = Block(post_norm=True)(x, jnp.tri(length, dtype=bool))
        return nn.Dense(text.VOCABULARY)(x)


class Encoder(nn.Module):
    """Cuts its input into `pieces`, and classifies the mean of their features."""

    pieces: int
    width: int
    depth: int
    classes: int
    post_norm: bool
    kernel_init: Any

    @nn.compact
    def __call__(self, x: jax.Array, training: bool = False) -> jax.Array:
        dense = functools.partial(nn.Dense, kernel_init=self.kernel_init)
        x = dense(self.width)(x.reshape(len(x), self.pieces, -1))
        x += self.param("places", self.kernel_init, x.shape[1:])
        for _ in range(self.depth):
            x = Block(self.post_norm, self.kernel_init)(x)
        return dense(self.classes)(nn.LayerNorm()(x).mean(1))


class Tower(nn.Module):
    """Dense layers with BatchNorm and no skips."""

    width: int
    depth: int
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, training: bool = False) -> jax.Array:
        dense = functools.partial(nn.Dense, kernel_init=nn.initializers.normal(0.01))
        for _ in range(self.depth):
            norm = nn.BatchNorm(use_running_average=not training, momentum=0.9)
            x = nn.relu(norm(dense(self.width, use_bias=False)(x)))
        return dense(self.classes)(x)


def post_norm(setup: Setup) -> Workload:
    width, depth, length = setup.pick((8, 1, 8), (48, 3, 12), (256, 6, 128))
    steps = setup.pick(80, 800, 20_000)
    return language.language_model(
        setup, Decoder(width, depth), length, optimizer="adamw", steps=steps, watched=128
    )


def on_strips(
    setup: Setup, size: tuple[int, int, int], *, post_norm: bool, kernel_init: Any
) -> Workload:
    """An encoder of images. `size` is the standard width, depth and count of steps."""
    width, depth, steps = setup.pick((8, 1, 80), size, (384, 12, 40_000))
    module = Encoder(7, width, depth, 10, post_norm, kernel_init)
    splits = vision.fashion(setup, shrink=True)
    return classifier(module, splits, optimizer="adamw", batch_size=24, steps=steps, watched=512)


def vit(setup: Setup) -> Workload:
    small = nn.initializers.truncated_normal(0.02)
    return on_strips(setup, (64, 3, 1200), post_norm=False, kernel_init=small)


def on_frames(
    setup: Setup, size: tuple[int, int, int], *, post_norm: bool, kernel_init: Any, **settings: Any
) -> Workload:
    """An encoder of phone frames. `size` is the standard width, depth and count of steps."""
    splits, classes = phones.all_frames(setup)
    width, depth, steps = setup.pick((8, 1, 80), size, (512, 12, 40_000))
    module = Encoder(2 * speech.CONTEXT + 1, width, depth, classes, post_norm, kernel_init)
    return classifier(module, splits, steps=steps, watched=512, **settings)


def speech_encoder(setup: Setup) -> Workload:
    return on_frames(
        setup, (32, 6, 1200), post_norm=True, kernel_init=GLOROT, optimizer="adam", batch_size=24
    )


def speech_momentum(setup: Setup) -> Workload:
    return on_frames(
        setup,
        (32, 4, 1200),
        post_norm=False,
        kernel_init=LECUN,
        optimizer="momentum",
        batch_size=32,
    )


def deep_mixer(setup: Setup) -> Workload:
    width, depth, steps = setup.pick((8, 1, 80), (24, 6, 1000), (256, 24, 40_000))
    module, splits = vision.Mixer(width, depth), vision.fashion(setup, shrink=True)
    return classifier(module, splits, optimizer="adam", batch_size=24, steps=steps, watched=512)


def tower(setup: Setup) -> Workload:
    splits, classes = phones.all_frames(setup)
    width, depth, steps = setup.pick((8, 1, 80), (96, 6, 2000), (1024, 12, 40_000))
    module = Tower(width, depth, classes)
    return classifier(
        module, splits, optimizer="momentum", batch_size=64, steps=steps, watched=1024
    )
