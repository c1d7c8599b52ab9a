"""`auto` tells deep networks, transformers and adapters, and gives them lower rates."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import nmlr
from nmlr import _kinds
from nmlr._reading import read
from nmlr._spread import Corrections
from nmlr._state import traits
from tests.core.verdicts import verdict
from tests.support import optimised, wander


def drawn(*shape):
    return np.random.default_rng(shape).normal(0, 0.02, shape).astype("float32")


def zeros(*shape):
    return np.zeros(shape, "float32")


def block(width, heads):
    """The shapes in a Flax transformer layer: six matrices, their biases, and two norms."""
    size = width // heads
    attention = [(width, heads, size), (heads, size)] * 3 + [(heads, size, width), (width,)]
    return [*attention, (width, 4 * width), (4 * width,), (4 * width, width), *[(width,)] * 5]


def depth_factor(shapes, moving=True):
    return _kinds.for_depth(shapes, jnp.full(len(shapes), moving))[0]


@given(st.integers(2, 8), st.sampled_from([32, 128]), st.sampled_from([1, 2, 8]))
def test_depth_counts_the_matrices_whether_or_not_they_are_stacked(layers, width, heads):
    head = [(width, width // heads)]  # As wide as an attention head, so that it might mislead.
    apart = depth_factor(block(width, heads) * layers)
    stacked = depth_factor([(layers, *shape) for shape in block(width, heads)])
    assert apart == stacked == pytest.approx(min(0.6 * layers, 3))
    assert depth_factor(block(width, heads) * layers + head) <= apart + 0.11


def test_frozen_layers_add_no_depth():
    assert depth_factor(block(32, 2) * 8, moving=False) == 1


@pytest.mark.parametrize(
    ("leaf", "found"),
    [
        (np.ones(32), True),
        (np.ones((96, 1024), jnp.bfloat16), True),
        (np.ones(1), False),
        (np.ones(0), False),
        (np.linspace(0.99, 1.01, 32), False),
        (np.array([0, 0, 0, 2.0]), False),
        (np.ones(32, int), False),
    ],
    ids=["gains", "stacked", "temperature", "empty", "trained", "unit on average", "counts"],
)
def test_unit_gains_tell_a_normalised_model(leaf, found):
    assert read([leaf], [leaf], Corrections()).has_unit_gains == found


@pytest.mark.parametrize(
    ("names", "found"),
    [
        ("wq wk wv", True),
        ("W_Q W_K", True),
        ("q_proj k_proj", True),
        ("toQueries toKeys", True),
        ("Wqkv", True),
        ("h.0.attn.c_proj.weight", True),
        ("q_network kernel", False),
        ("query_tower item_tower", False),
        ("keyword squeeze", False),
    ],
)
def test_names_tell_attention(names, found):
    assert _kinds.names_attention(dict.fromkeys(names.split(), zeros(4, 4))) == found


def test_the_attention_layers_of_the_frameworks_are_told():
    def layers(key):
        return (
            nn.MultiHeadDotProductAttention(2).init(key, jnp.ones((3, 8))),
            nnx.state(nnx.MultiHeadAttention(2, 8, rngs=nnx.Rngs(key))),
            eqx.filter(eqx.nn.MultiheadAttention(2, 8, key=key), eqx.is_array),
        )

    assert all(map(_kinds.names_attention, jax.eval_shape(layers, jax.random.key(0))))


@pytest.mark.parametrize(
    ("name", "gain", "pretrained", "found"),
    [
        ("qkv", 1, None, True),
        ("up", 1, None, False),
        ("qkv", 2, None, False),
        ("qkv", 1, True, False),
    ],
    ids=["transformer", "no attention", "no norm", "pretrained"],
)
def test_only_fresh_attention_with_norms_warms_up(name, gain, pretrained, found):
    params = {name: drawn(8, 24), "scale": np.full(8, gain, "float32")}
    tx = nmlr.auto(total_steps=100, pretrained=pretrained)
    state = jax.jit(lambda p: tx.update(p, tx.init(p), p, heldout_fn=lambda _: 1.0)[1])(params)
    assert traits(state.ledger.unpacked()).fresh_transformer == found


ATTENTION = [drawn(512, 8, 64), zeros(8, 64)] * 3
LORA = [drawn(64, 4), zeros(4, 64)] * 2
MODELS = {
    "lora": (LORA, True),
    "lora, transposed and stacked": ([drawn(12, 4, 64), zeros(12, 64, 4)] * 2, True),
    "lora in its model": ([*LORA, drawn(64, 64), np.ones(64, "float32")], True),
    "one zero head": ([drawn(4, 64), drawn(4, 64), drawn(4, 64), zeros(64, 4)], False),
    "blocks that start at zero": ([drawn(16, 64), zeros(64, 16)] * 2, False),
    "attention biases": (ATTENTION, False),
    "stacked norms": ([np.ones((4, 64), "float32"), zeros(4, 64)] * 2, False),
    "embedding tables": ([drawn(100, 8)] * 4, False),
}


@pytest.mark.parametrize(("params", "found"), MODELS.values(), ids=MODELS)
def test_adapters_are_told_from_other_thin_matrices(params, found):
    assert read(params, params, Corrections()).looks_adapted == found


def test_twenty_normalised_layers_stray_half_as_far_though_the_gains_have_moved():
    layers = 50 * drawn(20, 16, 32)
    gains, others = (
        wander([layers, np.full((20, 32), gain, "float32")])[1].spread.relative
        for gain in (1, 1.001)
    )
    assert gains / others == pytest.approx(1 / 2, 0.15)


@given(st.floats(0.02, 1))
@pytest.mark.parametrize(("moving", "factor", "least"), [(10, 1, 0.25), (20, 2, 0.1)])
def test_small_weights_count_as_smaller_in_a_deep_network(moving, factor, least, size):
    means, signs = [np.full((32, 32), size, "float32")] * 20, np.tile(np.float32([1, -1]), (32, 16))
    params = [mean + 0.005 * signs * (index < moving) for index, mean in enumerate(means)]
    spread = read(means, params, Corrections()).if_normalised.relative
    assert spread == pytest.approx(factor * 0.005 / max(size, least), 1e-3)


@optimised
def sine_error(rate, seed):
    """A network with small weights and a factor of 30 in each sine fits a noisy wave."""
    first, *others, data = jax.random.split(jax.random.key(seed), 5)
    params = [jax.random.uniform(first, (2, 32), minval=-1)] + [
        jax.random.uniform(key, (32, width), minval=-1) / 70
        for key, width in zip(others, (32, 32, 1), strict=True)
    ]

    def loss(params, key=data, noise=0.0, size=256):
        x, error = jax.random.uniform(key, (2, size), minval=-1)
        hidden = jnp.stack([x, jnp.ones(size)], 1)
        for matrix in params[:-1]:
            hidden = jnp.sin(30 * hidden @ matrix)
        return jnp.mean(((hidden @ params[-1])[:, 0] - jnp.sin(20 * x**2) - noise * error) ** 2)

    tx = nmlr.auto(optax.adam(rate), total_steps=600, heldout_fn=loss)

    def step(carry, key):
        params, state = carry
        updates, state = tx.update(jax.grad(loss)(params, key, 1.0, 32), state, params)
        return (optax.apply_updates(params, updates), state), None

    state = jax.lax.scan(step, (params, tx.init(params)), jax.random.split(data, 600))[0][1]
    return nmlr.info(state).best_value


@given(st.floats(-5, -1), st.integers(0, 1000))
def test_weights_that_are_small_by_design_are_not_driven_too_far(exponent, seed):
    assert sine_error(10.0**exponent, seed) < 0.025


def test_adapters_stray_half_as_far_and_info_says_so():
    # Under 256 elements each, so that the spread of a typical matrix has no say.
    small = [drawn(32, 4), zeros(4, 32)] * 4
    info, reading = wander(small)
    other_info, other = wander([leaf + 1e-6 for leaf in small])
    assert reading.spread.relative / other.spread.relative == pytest.approx(1 / 2, 0.15)
    assert info.pretrained and not other_info.pretrained


@pytest.mark.parametrize(("adapted", "factor"), [(True, 0.75), (False, 2)])
def test_adapters_are_held_to_their_own_sizes_unlike_trained_weights(adapted, factor):
    found = {"pretrained": True, "adapted": adapted}
    assert verdict((10.0, 5, 4), 0.001, 900, 9000, False, by_matrix=0.2, **found)[1] == factor


def test_adapters_count_only_while_they_are_most_of_what_moves():
    means = LORA + [drawn(64, 64)] * 4
    for others, found in (0, True), (1e-3, False):
        params = [leaf + (1e-3 if 4 in leaf.shape else others) for leaf in means]
        assert read(means, params, Corrections()).looks_adapted == found


def test_pretrained_false_overrules_adapters():
    assert not read(LORA, LORA, Corrections(pretrained=False)).looks_adapted
