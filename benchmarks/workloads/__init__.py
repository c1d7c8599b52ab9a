"""The workloads by name."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.workloads import (
    clicks,
    continuous,
    humps,
    language,
    normalised,
    phones,
    scales,
    setbacks,
    transfer,
    transformers,
    vision,
    warm_starts,
)
from benchmarks.workloads.base import Setup, Workload, evaluated


class Entry(NamedTuple):
    """`centre` is the middle of the grid of starting rates, as a power of ten."""

    build: Callable[[Setup], Workload]
    centre: float
    unit: str = "error, %"


MAIN = {
    "phones-sigmoid": Entry(phones.recipe, 0.5, "frame error, %"),
    "phones-relu": Entry(phones.relu, -2, "frame error, %"),
    "fashion-mlp": Entry(vision.mlp, -1),
    "transformer": Entry(language.transformer, -2, "bits per character"),
    "teacher": Entry(continuous.teacher, -0.5, "squared error"),
    "fashion-cnn": Entry(vision.cnn, -1),
    "friedman": Entry(continuous.friedman, -1.5, "squared error"),
    "vae": Entry(continuous.vae, -2, "negative ELBO"),
    "300-steps": Entry(vision.short_run, -1.5),
    "30000-steps": Entry(phones.long_run, -2, "frame error, %"),
    "gru": Entry(language.gru, 0, "bits per character"),
    "residual": Entry(phones.residual, -2, "frame error, %"),
    "mixer": Entry(vision.mixer, -2),
    "autoencoder": Entry(continuous.autoencoder, -1.5, "excess nats"),
    "density": Entry(continuous.density, -2.5, "negative log-density"),
    "diffusion": Entry(continuous.diffusion, -2, "squared error an image"),
    "factors": Entry(continuous.factors, 0, "squared error an entry"),
    "time-delay": Entry(phones.time_delay, -2, "frame error, %"),
    "fine-tuning": Entry(vision.fine_tuning, -2.5),
    "lstm": Entry(language.lstm, -1.5, "bits per character"),
    "two-towers": Entry(continuous.two_towers, -1, "nats a match"),
    "n-grams": Entry(language.n_grams, 0.5, "bits per character"),
    "deep": Entry(phones.deep, -2, "frame error, %"),
    "counts": Entry(continuous.counts, -1.5, "deviance"),
    "clicks": Entry(clicks.clicks, -2.5, "excess millinats"),
    "continued": Entry(language.continued, -2.5, "bits per character"),
}
PRETRAINED = {
    "bert-tiny": Entry(transfer.bert_tiny, -3, "nats"),
    "bert-base": Entry(transfer.bert_base, -3.5, "nats"),
    "dino": Entry(transfer.dino, -3.5, "nats"),
    "t5": Entry(transfer.t5, -2, "nats"),
    "gpt2": Entry(transfer.gpt2, -2.5, "nats"),
    "lora-bert": Entry(functools.partial(transfer.lora, transfer.bert_tiny, 8), -2.5, "nats"),
    "lora-t5": Entry(functools.partial(transfer.lora, transfer.t5, 16), -2, "nats"),
}
NORMALISED = {
    "bert-fresh": Entry(transfer.bert_fresh, -3, "nats"),
    "post-norm": Entry(normalised.post_norm, -2, "bits per character"),
    "vit": Entry(normalised.vit, -2.5),
    "speech-encoder": Entry(normalised.speech_encoder, -2, "frame error, %"),
    "speech-momentum": Entry(normalised.speech_momentum, -0.5, "frame error, %"),
    "deep-mixer": Entry(normalised.deep_mixer, -2),
    "tower": Entry(normalised.tower, -1, "frame error, %"),
}
TRANSFORMERS = {
    "speech-layer": Entry(transformers.speech_layer, -2.5, "frame error, %"),
    "in-context": Entry(transformers.in_context, -2.5, "squared error"),
    "recall": Entry(transformers.recall, -2.5, "nats"),
    "addition": Entry(transformers.addition, -2.5, "nats"),
    "image-layers": Entry(transformers.image_layers, -2.5),
    "speech-pre-norm": Entry(transformers.speech_pre_norm, -2.5, "frame error, %"),
    "text-layer": Entry(transformers.text_layer, -2, "bits per character"),
    "few-shot": Entry(transformers.few_shot, -2.5, "nats"),
}
SETBACKS = {
    "resnet": Entry(setbacks.resnet, -1),
    "accuracy": Entry(setbacks.accuracy, -2),
    "f1": Entry(setbacks.f1, -2, "100 - F1, %"),
    "rare-classes": Entry(setbacks.rare_classes, -1),
    "speech-resnet": Entry(setbacks.speech_resnet, -2, "frame error, %"),
    "tower-accuracy": Entry(setbacks.tower_accuracy, -1, "frame error, %"),
    "speech-f1": Entry(setbacks.speech_f1, -1, "100 - F1, %"),
}
HUMPS = {
    "sum": Entry(humps.modular_sum, -2, "nats"),
    "sum-attention": Entry(humps.sum_attention, -2, "nats"),
    "difference": Entry(humps.difference, -2, "nats"),
    "parity": Entry(humps.parity, -0.5, "nats"),
    "permutations": Entry(humps.permutations, -2, "nats"),
    "product": Entry(humps.product, -2, "nats"),
    "sum-accuracy": Entry(humps.sum_accuracy, -2, "nats"),
}
SCALES = {
    "sine-photo": Entry(scales.sine_photo, -3.5, "squared error"),
    "sine-short": Entry(scales.sine_short, -3.5, "squared error"),
    "multiplier": Entry(scales.multiplier, -3.5),
    "torch-pairs": Entry(scales.torch_pairs, -2, "bits per character"),
    "sine-volume": Entry(scales.sine_volume, -3.5),
    "speech-multiplier": Entry(scales.speech_multiplier, -3, "frame error, %"),
    "torch-gru": Entry(scales.torch_gru, -2, "bits per character"),
}
STUDY = {
    f"{activation}-{optimizer}-{inputs}": Entry(
        functools.partial(vision.study, activation, optimizer, inputs),
        {"sgd": -0.5, "adamax": -2}[optimizer] + {"selu": 0, "sigmoid": 1}[activation],
    )
    for activation, optimizer, inputs in itertools.product(
        ("selu", "sigmoid"), ("sgd", "adamax"), ("normalised", "standardised")
    )
}


def _altered(
    name: str, centre: float | None = None, by_loss: bool = False, **changes: Any
) -> Entry:
    """A workload with other settings, perhaps on another grid or scored by its loss."""
    entry = (MAIN | SCALES)[name]

    def build(setup: Setup) -> Workload:
        workload = entry.build(setup)
        error = evaluated(workload.loss) if by_loss else workload.error
        return dataclasses.replace(workload, error=error, **changes)

    return Entry(
        build, entry.centre if centre is None else centre, "nats" if by_loss else entry.unit
    )


ABLATED = (
    "phones-sigmoid",
    "phones-relu",
    "fashion-mlp",
    "transformer",
    "teacher",
    "vae",
    "factors",
)
SHORT = {f"{name}-300": _altered(name, steps=300) for name in ABLATED}
BRIEF = {
    f"{name}-{steps}": _altered(name, steps=steps)
    for steps, names in {
        40: ("teacher", "sine-short", "vae", "counts", "gru", "time-delay", "fine-tuning"),
        120: ("two-towers", "density", "friedman", "diffusion", "n-grams", "mixer", "continued"),
    }.items()
    for name in names
}
SLOW_MOMENTUM = {
    "lion": _altered("phones-relu", -3, optimizer="lion", steps=1500),
    "momentum-0.99": _altered("fashion-mlp", -1.5, optimizer="momentum-0.99", steps=1000),
    "lion-gru": _altered("gru", -2.5, optimizer="lion", steps=1200),
    "lion-diffusion": _altered("diffusion", -3, optimizer="lion"),
    "momentum-0.98": _altered("time-delay", -1.5, optimizer="momentum-0.98", steps=2000),
}
LONG_MEMORY = {
    "lamb-friedman": _altered("friedman", -1.5, optimizer="lamb", steps=2500),
    "lamb-diffusion": _altered("diffusion", -1.5, optimizer="lamb", steps=1500),
    "lars-counts": _altered("counts", 0.5, optimizer="lars", steps=1200),
    "ademamix-friedman": _altered("friedman", -1.5, optimizer="ademamix", steps=2500),
    "ademamix-images": _altered("fashion-mlp", -2.5, optimizer="ademamix", steps=1200),
}
_noisy = functools.partial(_altered, by_loss=True)
NOISY = {
    "noisy-adam": _noisy("phones-relu", -2, batch_size=64, steps=1500),
    "noisy-momentum": _noisy("phones-relu", -1, batch_size=64, steps=1500, optimizer="momentum"),
    "noisy-tanh": _noisy("30000-steps", -2, batch_size=16, steps=4000, optimizer="adam"),
    "noisy-images": _noisy("fashion-mlp", -2.5, batch_size=16, steps=2500, optimizer="adamw"),
    "noisy-pairs": _noisy("torch-pairs", -2, batch_size=4, steps=2500),
    "noisy-delay": _noisy("time-delay", -1.5, batch_size=24, steps=2000, optimizer="momentum"),
}


def _resumed(name: str, centre: float, rate: float, before: int, steps: int) -> Entry:
    entry = (MAIN | SCALES)[name]

    def build(setup: Setup) -> Workload:
        return warm_starts.resumed(entry.build(setup), rate, before, steps, setup)

    return Entry(build, centre, entry.unit)


WARM_STARTS = {
    "resumed-deep": _resumed("deep", -2.5, 5e-3, 1000, 2000),
    "resumed-diffusion": _resumed("diffusion", -2.5, 5e-3, 800, 2000),
    "resumed-time-delay": _resumed("time-delay", -2, 5e-3, 800, 2000),
    "resumed-autoencoder": _resumed("autoencoder", -1.5, 0.02, 2000, 3000),
    "resumed-vae": _resumed("vae", -2.5, 3e-3, 6000, 2000),
    "shifted": Entry(warm_starts.shifted, -2.5),
    "few-shifted": Entry(warm_starts.few_shifted, -3),
    "new-head": Entry(warm_starts.new_head, -3),
    "upside-down": Entry(warm_starts.upside_down, -2.5),
    "resumed-towers": _resumed("two-towers", -1, 0.05, 1500, 2500),
    "resumed-mixer": _resumed("mixer", -2, 1e-2, 600, 1500),
    "resumed-tanh": _resumed("30000-steps", -2, 0.02, 6000, 10_000),
    "resumed-pairs": _resumed("torch-pairs", -2, 1e-2, 1000, 1500),
    "resumed-lstm": _resumed("lstm", -2.5, 2e-2, 1000, 300),
    "grainy": Entry(warm_starts.grainy, -3),
}
NEAR_OPTIMUM = {
    "refit": Entry(warm_starts.refit, -4, "squared error, in millionths"),
    "resumed-counts": _resumed("counts", -2.5, 0.01, 3000, 1000),
    "resumed-factors": _resumed("factors", -1, 1.0, 5000, 1500),
}
WORKLOADS = {
    **MAIN,
    **PRETRAINED,
    **NORMALISED,
    **TRANSFORMERS,
    **SETBACKS,
    **HUMPS,
    **SCALES,
    **SLOW_MOMENTUM,
    **WARM_STARTS,
    **NEAR_OPTIMUM,
    **LONG_MEMORY,
    **NOISY,
    **SHORT,
    **BRIEF,
    **STUDY,
    "digits": Entry(vision.digits, 0),
}


@functools.lru_cache(maxsize=1)
def build(name: str, setup: Setup) -> Workload:
    return WORKLOADS[name].build(setup)
