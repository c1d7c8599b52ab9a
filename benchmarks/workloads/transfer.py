"""Published models, cut to their first layers and fine-tuned whole under a new classifier."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax

from benchmarks.data import glosses, hub
from benchmarks.workloads import encoders, vision
from benchmarks.workloads.base import Batch, Model, Setup, Workload, sample

BERT_TINY, BERT_BASE = "google/bert_uncased_L-2_H-128_A-2", "google-bert/bert-base-uncased"
DINO = "facebook/dinov2-small"
_SCORED = 2048  # The size of the held-out and test splits.
_VOCABULARY, _PADDING, _UNKNOWN = 4096, 0, 100


def bert_tiny(setup: Setup) -> Workload:
    return _bert(setup, BERT_TINY, 2, steps=setup.pick(80, 520, 20_000), watched=256)


def bert_base(setup: Setup) -> Workload:
    depth, steps = setup.pick((1, 80), (1, 240), (12, 5000))
    return _bert(setup, BERT_BASE, depth, steps=steps, watched=96)


def dino(setup: Setup) -> Workload:
    depth, steps = setup.pick((1, 80), (2, 400), (12, 5000))
    weights = _first_layers(hub.weights(DINO), depth, "layernorm.")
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


def _bert(setup: Setup, model: str, depth: int, **settings: Any) -> Workload:
    classes = glosses.load(setup.data)
    tokens = hub.token_ids(BERT_BASE, list(classes), setup.pick(8, 14, 64))  # Both share its words.
    tokens, labels = sample((tokens, np.array(list(classes.values()), np.int32)), None)
    cut = min(_SCORED, len(labels) // 4)
    weights = _first_layers(hub.weights(model), depth)
    if setup.size != "full":  # The rows of rare words would take most of the optimizer's time.
        table = weights["embeddings.word_embeddings.weight"]
        uses = np.bincount(tokens[2 * cut :].ravel(), minlength=len(table))
        kept = np.union1d(np.argsort(-uses, stable=True)[:_VOCABULARY], [_PADDING, _UNKNOWN])
        tokens = np.searchsorted(kept, np.where(np.isin(tokens, kept), tokens, _UNKNOWN))
        weights["embeddings.word_embeddings.weight"] = table[kept]

    def encode(weights: encoders.Weights, tokens: jax.Array) -> jax.Array:
        return encoders.bert(weights, depth, tokens)

    parts = slice(2 * cut, None), slice(cut), slice(cut, 2 * cut)
    splits = [(tokens[part], labels[part]) for part in parts]
    return _classifier(encode, weights, splits, len(glosses.CLASSES), **settings)


def _first_layers(published: dict[str, Any], depth: int, *also: str) -> dict[str, Any]:
    wanted = ("embeddings.", *(f"encoder.layer.{index}." for index in range(depth)), *also)
    renamed = {
        name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias"): array
        for name, array in published.items()
    }
    return {name: array for name, array in renamed.items() if name.startswith(wanted)}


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

    def loss(params: Any, _: None, batch: Batch, key: Any) -> tuple[jax.Array, None]:
        return error(params, None, batch), None

    return Workload(train, heldout, test, init, loss, error, "adamw", 16, **settings)
