"""Published models, cut to their first layers and fine-tuned whole under a new classifier."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax

from benchmarks.data import glosses, hub
from benchmarks.workloads import encoders, vision
from benchmarks.workloads.base import Batch, Model, Setup, Workload, sample

BERT_TINY, BERT_BASE = "google/bert_uncased_L-2_H-128_A-2", "google-bert/bert-base-uncased"
DINO, T5, GPT2 = "facebook/dinov2-small", "google-t5/t5-small", "distilbert/distilgpt2"
_SCORED = 2048  # The size of the held-out and test splits.
_VOCABULARY, _PADDING = 4096, 0
_IN_A_LAYER, _LORA_GAIN = re.compile(r"\.\d+\."), 2.0


def bert_tiny(setup: Setup) -> Workload:
    return _bert(setup, BERT_TINY, 2, steps=setup.pick(80, 520, 20_000), watched=256)


def bert_fresh(setup: Setup) -> Workload:
    """The control: the tiny BERT as its authors initialised it, with nothing learnt."""
    depth, steps = setup.pick((1, 80), (2, 1000), (2, 20_000))
    workload = _bert(setup, BERT_TINY, depth, steps=steps, watched=256)

    def init(seed: int) -> Model:
        params, rng = workload.init(seed)[0], np.random.default_rng([seed, 1])

        def drawn(name: str, array: np.ndarray) -> np.ndarray:
            if array.ndim == 1:
                return np.full_like(array, name.endswith("LayerNorm.weight"))
            return rng.normal(0, 0.02, array.shape).astype(np.float32)

        fresh = {name: drawn(name, array) for name, array in sorted(params["encoder"].items())}
        return {**params, "encoder": fresh}, None

    return dataclasses.replace(workload, init=init)


def bert_base(setup: Setup) -> Workload:
    depth, steps = setup.pick((1, 80), (1, 240), (12, 5000))
    return _bert(setup, BERT_BASE, depth, steps=steps, watched=96)


def dino(setup: Setup) -> Workload:
    depth, steps = setup.pick((1, 80), (2, 400), (12, 5000))
    weights = _first_layers(DINO, "encoder.layer", depth, "embeddings.", "layernorm.")
    del weights["embeddings.mask_token"]
    train, heldout, test = vision.fashion(setup)
    first, places = np.split(weights["embeddings.position_embeddings"], [1], axis=1)
    side, new_side = math.isqrt(places.shape[1]), train[0].shape[1] // encoders.PATCH
    grid = places.reshape(side, side, -1)
    grid = jax.image.resize(grid, (new_side, new_side, grid.shape[2]), "cubic")
    weights["embeddings.position_embeddings"] = np.hstack([first, grid.reshape(1, new_side**2, -1)])

    def encode(weights: encoders.Weights, grey: jax.Array) -> jax.Array:
        # About ImageNet's mean and deviation.
        return encoders.dino(weights, depth, ((grey - 0.45) / 0.225)[..., None].repeat(3, -1))

    splits = train, sample(heldout, _SCORED), sample(test, _SCORED)
    return _classifier(encode, weights, splits, 10, steps=steps, watched=256)


def t5(setup: Setup) -> Workload:
    depth, steps = setup.pick((1, 80), (1, 300), (6, 5000))
    weights = _first_layers(T5, "encoder.block", depth, "shared.", "encoder.final_layer_norm.")
    weights, splits = _definitions(setup, T5, weights, "shared.weight", unknown=2)
    return _reader(encoders.t5, depth, weights, splits, steps=steps, watched=128)


def gpt2(setup: Setup) -> Workload:
    depth, steps = setup.pick((1, 80), (1, 240), (6, 5000))
    weights = _first_layers(GPT2, "h", depth, "wte.", "wpe.", "ln_f.")
    # The causal masks are stored among the weights.
    weights = {name: array for name, array in weights.items() if not name.endswith(".attn.bias")}
    end_of_text = len(weights["wte.weight"]) - 1
    weights, splits = _definitions(setup, GPT2, weights, "wte.weight", unknown=end_of_text)
    return _reader(encoders.gpt2, depth, weights, splits, steps=steps, watched=96)


def lora(published: Callable[[Setup], Workload], rank: int, setup: Setup) -> Workload:
    """The published weights stay out of the params; each matrix of their layers gets an adapter."""
    whole = published(setup)
    frozen = jax.device_put(whole.init(0)[0]["encoder"])
    inner = {name: w for name, w in frozen.items() if _IN_A_LAYER.search(name) and w.ndim == 2}
    shapes = {name: w.shape for name, w in sorted(inner.items()) if "bias" not in name}

    def init(seed: int) -> Model:
        rng = np.random.default_rng([seed, 2])

        def adapter(rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
            down = rng.uniform(-1, 1, (rank, columns)) / columns**0.5
            return np.zeros((rows, rank), np.float32), down.astype(np.float32)

        adapters = {name: adapter(*shape) for name, shape in shapes.items()}
        return {**whole.init(seed)[0], "encoder": adapters}, None

    def error(params: Any, _: None, batch: Batch) -> jax.Array:
        adapters = params["encoder"].items()
        merged = {name: frozen[name] + _LORA_GAIN * up @ down for name, (up, down) in adapters}
        return whole.error({**params, "encoder": frozen | merged}, None, batch)

    return dataclasses.replace(whole, init=init, loss=_as_loss(error), error=error)


def _as_loss(error: Callable[..., jax.Array]) -> Callable[..., tuple[jax.Array, None]]:
    return lambda params, _, batch, key: (error(params, None, batch), None)


def _bert(setup: Setup, model: str, depth: int, **settings: Any) -> Workload:
    weights = _first_layers(model, "encoder.layer", depth, "embeddings.")
    table = "embeddings.word_embeddings.weight"  # Both models have the base one's words.
    weights, splits = _definitions(setup, BERT_BASE, weights, table, unknown=100)
    return _reader(encoders.bert, depth, weights, splits, **settings)


def _definitions(
    setup: Setup, tokenizer: str, weights: dict[str, Any], table: str, unknown: int
) -> tuple[dict[str, Any], list[Batch]]:
    """The splits as tokens, and `weights` with the rows of `table` that they need."""
    classes = glosses.load(setup.data)
    tokens = hub.token_ids(tokenizer, list(classes), setup.pick(8, 14, 64))
    tokens, labels = sample((tokens, np.array(list(classes.values()), np.int32)), None)
    cut = min(_SCORED, len(labels) // 4)
    if setup.size != "full":  # The rows of rare words would take most of the optimizer's time.
        uses = np.bincount(tokens[2 * cut :].ravel(), minlength=len(weights[table]))
        kept = np.union1d(np.argsort(-uses, stable=True)[:_VOCABULARY], [_PADDING, unknown])
        tokens = np.searchsorted(kept, np.where(np.isin(tokens, kept), tokens, unknown))
        weights = {**weights, table: weights[table][kept]}
    parts = slice(2 * cut, None), slice(cut), slice(cut, 2 * cut)
    return weights, [(tokens[part], labels[part]) for part in parts]


def _reader(
    encoder: Callable[..., jax.Array],
    depth: int,
    weights: dict[str, Any],
    splits: Sequence[Batch],
    **settings: Any,
) -> Workload:
    def encode(weights: encoders.Weights, tokens: jax.Array) -> jax.Array:
        return encoder(weights, depth, tokens)

    return _classifier(encode, weights, splits, len(glosses.CLASSES), **settings)


def _first_layers(model: str, stack: str, depth: int, *also: str) -> dict[str, Any]:
    wanted = (*(f"{stack}.{index}." for index in range(depth)), *also)
    renamed = {_plain(name): array for name, array in hub.weights(model).items()}
    return {name: array for name, array in renamed.items() if name.startswith(wanted)}


def _plain(name: str) -> str:
    name = name.removeprefix("bert.").removeprefix("transformer.")
    return name.replace(".gamma", ".weight").replace(".beta", ".bias")


def _classifier(
    encode: Callable[..., jax.Array],
    weights: dict[str, Any],
    splits: Sequence[Batch],
    classes: int,
    **settings: Any,
) -> Workload:
    """Scored by the cross-entropy, which on small splits is steadier than the error."""
    train, heldout, test = splits
    width = jax.eval_shape(encode, weights, train[0][:1]).shape[-1]

    def init(seed: int) -> Model:
        kernel = np.random.default_rng(seed).normal(0, 0.02, (width, classes)).astype(np.float32)
        return {"encoder": weights, "kernel": kernel, "bias": np.zeros(classes, np.float32)}, None

    def error(params: Any, _: None, batch: Batch) -> jax.Array:
        logits = encode(params["encoder"], batch[0]) @ params["kernel"] + params["bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    return Workload(train, heldout, test, init, _as_loss(error), error, "adamw", 16, **settings)
