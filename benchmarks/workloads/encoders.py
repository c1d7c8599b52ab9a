"""BERT, DINOv2, T5's encoder and GPT-2, as functions of their published weights by name."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

type Weights = dict[str, jax.Array]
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


def t5(weights: Weights, depth: int, tokens: jax.Array) -> jax.Array:
    """The mean of the tokens' features, without the padding."""

    def norm(name: str, x: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * weights[name]

    x, present = weights["shared.weight"][tokens], tokens > 0
    biases = weights["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
    bias = biases[_distance_buckets(tokens.shape[1])].transpose(2, 0, 1)[None]
    for block in (f"encoder.block.{index}.layer" for index in range(depth)):
        *inputs, output = (weights[f"{block}.0.SelfAttention.{part}.weight"].T for part in "qkvo")
        normed = norm(f"{block}.0.layer_norm.weight", x)
        parts = [normed @ matrix for matrix in inputs]
        x += _attend(parts, bias=bias, mask=present[:, None, None], scale=1.0) @ output
        up, down = (weights[f"{block}.1.DenseReluDense.{part}.weight"].T for part in ("wi", "wo"))
        x += jax.nn.relu(norm(f"{block}.1.layer_norm.weight", x) @ up) @ down
    return norm("encoder.final_layer_norm.weight", x).mean(1, where=present[..., None])


def gpt2(weights: Weights, depth: int, tokens: jax.Array) -> jax.Array:
    """The mean of the tokens' features, without the padding, which must come last."""

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    norm = functools.partial(_norm, weights, epsilon=1e-5)
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: tokens.shape[1]]
    for layer in (f"h.{index}" for index in range(depth)):
        parts = jnp.split(dense(f"{layer}.attn.c_attn", norm(f"{layer}.ln_1", x)), 3, -1)
        x += dense(f"{layer}.attn.c_proj", _attend(parts, is_causal=True))
        hidden = jax.nn.gelu(dense(f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", x)))
        x += dense(f"{layer}.mlp.c_proj", hidden)
    return norm("ln_f", x).mean(1, where=(tokens > 0)[..., None])


def _distance_buckets(length: int) -> np.ndarray:
    """T5's: 16 for each direction, of which 8 are exact and 8 are logarithmic up to 128."""
    ahead = np.arange(length) - np.arange(length)[:, None]
    far = (2 * np.log2(np.maximum(abs(ahead), 8) / 8)).astype(int)
    return 16 * (ahead > 0) + np.minimum(abs(ahead), 8) + np.minimum(far, 7)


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
    parts = [_dense(weights, f"{block}.{inputs}.{part}", x) for part in ("query", "key", "value")]
    return _dense(weights, f"{block}.output.dense", _attend(parts, mask=mask))


def _attend(parts: list[jax.Array], **options: Any) -> jax.Array:
    query, key, value = (part.reshape(*part.shape[:2], -1, _HEAD_WIDTH) for part in parts)
    return jax.nn.dot_product_attention(query, key, value, **options).reshape(parts[0].shape)
