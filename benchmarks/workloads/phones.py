"""Phone-frame classification: the paper's recipe, and ReLU networks on the same frames."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from benchmarks import decoding
from benchmarks.data import speech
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

# Hidden widths, frames of context on each side, and batch size.
TOPOLOGIES = {
    "small": ((64,) * 5 + (32,), 4, 256),
    "medium": ((256,) * 5 + (128,), 4, 256),
    "ebn50": ((1024,) * 5 + (512,), 4, 256),
    "swb300": ((2048,) * 5 + (256,), 5, 250),
}
PASSES = 20
_PRETRAINING = optax.sgd(1.0)


def spliced_splits(
    setup: Setup, frames: int | None, context: int = speech.CONTEXT
) -> tuple[list[Batch], int]:
    utterances = speech.load(setup.data)
    train, heldout, test = (speech.spliced(part, context) for part in speech.split(utterances))
    classes = 1 + max(int(labels.max()) for _, labels in utterances)
    return [sample(train, frames), sample(heldout, setup.pick(1024, 16_384, None)), test], classes


def all_frames(setup: Setup) -> tuple[list[Batch], int]:
    return spliced_splits(setup, setup.pick(1024, None, None))


def recipe(setup: Setup) -> Workload:
    hidden, context, batch_size = TOPOLOGIES[
        setup.topology or setup.pick("small", "small", "ebn50")
    ]
    splits, classes = spliced_splits(setup, setup.pick(1024, 76_800, None), context)
    module = MLP((*hidden, classes), nn.sigmoid)
    steps = PASSES * max(2, len(splits[0][0]) // batch_size)
    workload = classifier(
        module,
        splits,
        optimizer="sgd",
        batch_size=batch_size,
        steps=steps,
        watched=setup.pick(256, 4096, 32_768),
    )
    train, _, test = speech.split(speech.load(setup.data))
    hmm = decoding.estimate([labels for _, labels in train], classes)
    forward = jax.jit(
        lambda params, x: nn.log_softmax(jnp.asarray(module.apply({"params": params}, x)))
    )

    def phone_error(model: Model) -> dict[str, float]:
        log_posteriors = functools.partial(forward, model[0])
        references = [labels for _, labels in test]
        return {"phone_error": decoding.phone_error(hmm, log_posteriors, splits[2][0], references)}

    growing = [
        classifier(
            MLP((*hidden[:depth], classes), nn.sigmoid),
            splits,
            optimizer="sgd",
            batch_size=batch_size,
            steps=steps // PASSES,
            watched=0,
        )
        for depth in range(1, len(hidden) + 1)
    ]
    init = functools.cache(functools.partial(_pretrained, growing))
    return dataclasses.replace(workload, init=init, more_scores=phone_error)


def _pretrained(growing: list[Workload], seed: int) -> Model:
    """Discriminative pretraining: add a layer and a new softmax, sweep the data once, repeat."""
    params: dict[str, Any] = {}
    for stage in growing:
        params.pop("output", None)
        params, _ = pretrained(stage, ({**stage.init(seed)[0], **params}, None), _PRETRAINING, seed)
    return params, None


def relu(setup: Setup) -> Workload:
    splits, classes = all_frames(setup)
    module = MLP((*setup.pick((32,), (128, 128), (512,) * 4), classes))
    steps, watched = setup.pick((80, 256), (4000, 3072), (40_000, 16_384))
    return classifier(
        module, splits, optimizer="adam", batch_size=256, steps=steps, watched=watched
    )


class Residual(nn.Module):
    width: int
    blocks: int
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, training: bool = False) -> jax.Array:
        dense = functools.partial(nn.Dense, kernel_init=nn.initializers.normal(0.02))
        x = dense(self.width)(x)
        for _ in range(self.blocks):
            x += dense(self.width)(nn.silu(dense(2 * self.width)(nn.LayerNorm()(x))))
        return dense(self.classes)(nn.LayerNorm()(x))


def residual(setup: Setup) -> Workload:
    splits, classes = all_frames(setup)
    width, blocks, steps = setup.pick((16, 1, 80), (80, 4, 2000), (512, 8, 40_000))
    module = Residual(width, blocks, classes)
    return classifier(module, splits, optimizer="adamw", batch_size=96, steps=steps, watched=1024)


class TimeDelay(nn.Module):
    """Each layer joins three neighbouring frames into one."""

    width: int
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, training: bool = False) -> jax.Array:
        for frames in (3, 1):
            x = nn.Dense(self.width, use_bias=False)(x.reshape(len(x), frames, -1))
            x = nn.relu(nn.BatchNorm(use_running_average=not training)(x))
        return nn.Dense(self.classes)(x[:, 0])


def time_delay(setup: Setup) -> Workload:
    splits, classes = all_frames(setup)
    width, steps = setup.pick((8, 80), (96, 4000), (1024, 40_000))
    module = TimeDelay(width, classes)
    return classifier(module, splits, optimizer="adam", batch_size=64, steps=steps, watched=2048)


def long_run(setup: Setup) -> Workload:
    splits, classes = all_frames(setup)
    module = MLP((*setup.pick((16,), (48, 48), (512, 512)), classes), nn.tanh)
    steps = setup.pick(80, 30_000, 30_000)
    return classifier(
        module, splits, optimizer="momentum", batch_size=32, steps=steps, watched=4096
    )


def deep(setup: Setup) -> Workload:
    splits, classes = all_frames(setup)
    module = MLP((*setup.pick((16,) * 2, (48,) * 8, (512,) * 12), classes))
    steps = setup.pick(80, 1200, 40_000)
    return classifier(module, splits, optimizer="adam", batch_size=128, steps=steps, watched=768)
