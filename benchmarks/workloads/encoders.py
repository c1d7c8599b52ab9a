"""BERT and DINOv2, as functions of their published weights by name."""

import functools

import jax
import jax.numpy as jnp

Weights = dict[str, jax.Array]
PATCH, _HEAD_WIDTH = 14, 64


def bert(weights: Weights, depth: int, tokens: jax.Array) -> jax.Array:
    """The mean of the tokens' features, without the padding."""
    norm, present = functools.partial(_norm, weights, epsilon=1e-12), tokens > 0
    x = weights["embeddings.word_embeddings.weight"][tokens]
    x += weights["embeddings.position_embeddings.weight"][: tokens.shape[1]]
    x = norm("embeddings.LayerNorm", x + weights["embeddings.token_type_embeddings.weight"][0])
    for layer in (f"encoder.layer.{index}" for index in range(depth)):
        x += _attention(weights, f"{layer}.attention", "self", x, present[:, None, None])
        x = norm(f"{layer}.attention.output.LayerNorm", x)
        x += _mlp(weights, f"{layer}.intermediate.dense", f"{layer}.output.dense", x)
        x = norm(f"{layer}.output.LayerNorm", x)
    return x.mean(1, where=present[..., None])


def dino(weights: Weights, depth: int, images: jax.Array) -> jax.Array:
    """The mean of the features of a square RGB image's patches and of the class token."""
    norm, side = functools.partial(_norm, weights, epsilon=1e-6), images.shape[1] // PATCH
    patches = images.reshape(-1, side, PATCH, side, PATCH, 3).transpose(0, 1, 3, 5, 2, 4)
    patches = patches.reshape(len(images), side**2, -1)
    x = _dense(weights, "embeddings.patch_embeddings.projection", patches)
    x = jnp.concatenate([weights["embeddings.cls_token"].repeat(len(x), 0), x], 1)
    x += weights["embeddings.position_embeddings"]
    for layer in (f"encoder.layer.{index}" for index in range(depth)):
        change = _attention(weights, f"{layer}.attention", "attention", norm(f"{layer}.norm1", x))
        x += weights[f"{layer}.layer_scale1.lambda1"] * change
        change = _mlp(weights, f"{layer}.mlp.fc1", f"{layer}.mlp.fc2", norm(f"{layer}.norm2", x))
        x += weights[f"{layer}.layer_scale2.lambda1"] * change
    return norm("layernorm", x).mean(1)


def _dense(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    matrix = weights[f"{name}.weight"]
    return x @ matrix.reshape(len(matrix), -1).T + weights[f"{name}.bias"]


def _norm(weights: Weights, name: str, x: jax.Array, epsilon: float) -> jax.Array:
    standard = jax.nn.standardize(x, epsilon=epsilon)
    return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _mlp(weights: Weights, first: str, second: str, x: jax.Array) -> jax.Array:
    return _dense(weights, second, jax.nn.gelu(_dense(weights, first, x), approximate=False))


def _attention(
    weights: Weights, block: str, inputs: str, x: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    query, key, value = (
        _dense(weights, f"{block}.{inputs}.{part}", x).reshape(*x.shape[:2], -1, _HEAD_WIDTH)
        for part in ("query", "key", "value")
    )
    mixed = jax.nn.dot_product_attention(query, key, value, mask=mask)
    return _dense(weights, f"{block}.output.dense", mixed.reshape(x.shape))
