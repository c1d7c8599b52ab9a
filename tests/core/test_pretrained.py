"""`auto` tells pretrained weights from fresh ones, and gives them a lower rate."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.nn import initializers

import nmlr
from nmlr._reading import read
from nmlr._spread import Corrections
from tests.support import wander

SHAPE = (64, 64)


def laplace(key, shape):
    return jax.random.laplace(key, shape)


def pruned(draw):
    return lambda key, shape: draw(key, shape) * (jnp.arange(shape[1]) % 2)


FRESH = {
    "normal": initializers.normal(),
    "truncated": initializers.lecun_normal(),
    "uniform": initializers.glorot_uniform(),
    "positive": initializers.uniform(),
    "orthogonal": initializers.orthogonal(),
    "zeros": initializers.zeros,
    "sparse": pruned(initializers.normal()),
    "near identity": lambda key, shape: jnp.eye(*shape) + initializers.normal()(key, shape),
}


@functools.partial(jax.jit, static_argnums=0)
def matrices(draws, seed=0, size=1.0):
    keys = jax.random.split(jax.random.key(seed), len(draws))
    return [size * draw(key, SHAPE) for draw, key in zip(draws, keys, strict=True)]


def looks_trained(params):
    return read(params, params, Corrections()).looks_trained


@pytest.mark.parametrize("draw", FRESH.values(), ids=FRESH)
@given(st.integers(0, 10**6), st.floats(-25, 5))
def test_no_usual_initialiser_looks_trained(draw, seed, log_size):
    assert not looks_trained(matrices((draw, draw), seed, 10.0**log_size))


@pytest.mark.parametrize("draw", [laplace, pruned(laplace)], ids=["dense", "pruned"])
@given(st.integers(0, 10**6), st.floats(-5, 1))
def test_heavy_tails_look_trained_beside_a_fresh_head(draw, seed, log_size):
    assert looks_trained(matrices((draw, draw, FRESH["normal"]), seed, 10.0**log_size))


@pytest.mark.parametrize(("heavy", "fresh"), [(1, 0), (2, 2)])
def test_it_takes_two_matrices_and_a_majority(heavy, fresh):
    assert not looks_trained(matrices((laplace,) * heavy + (FRESH["normal"],) * fresh))


def strict_spread(sizes, gaps):
    """Over the factor for pretrained weights, with these root mean squares for each matrix."""
    unit = [x / jnp.sqrt(jnp.mean(x**2)) for x in matrices((laplace,) * 4)]
    means = [size * x for size, x in zip(sizes, unit, strict=True)]
    params = [x + gap * jnp.sign(x.T) for gap, x in zip(gaps, means, strict=True)]
    return read(means, params, Corrections()).if_pretrained.relative / 8


@given(st.floats(1, 15))
def test_a_table_of_large_weights_does_not_hide_the_motion_of_the_rest(table):
    typical = 0.01 / (0.2**3 * table) ** 0.25
    assert strict_spread([table, 0.2, 0.2, 0.2], [0.01] * 4) == pytest.approx(typical, 1e-3)


@given(st.floats(0.005, 0.5))
def test_trained_matrices_count_as_they_are_down_to_a_quarter_of_the_usual_size(size):
    counted = max(size, (2 / 64) ** 0.5 / 4)
    assert strict_spread([size] * 4, [1e-3] * 4) == pytest.approx(1e-3 / counted, 1e-3)


@pytest.mark.parametrize("creep", [0, 1e-6])
def test_layers_that_hardly_move_do_not_hide_the_motion_of_the_rest(creep):
    assert strict_spread([1] * 4, [creep, creep, 0.01, 0.01]) == pytest.approx(0.01, 1e-2)


def settled(params, seen_by_init=None, sizes=1.0, pretrained=None):
    """The spread as a share of that of fresh weights, and how the weights look by then."""
    fresh, ones = matrices(UNTRAINED), jnp.ones((3, *SHAPE))
    _, reading = wander(params, seen_by_init or params, list(sizes * ones), pretrained)
    share = reading.spread.relative / wander(fresh, fresh, list(ones), False)[1].spread.relative
    return float(share), reading.looks_trained


TRAINED, UNTRAINED = (laplace, laplace, jax.random.normal), (jax.random.normal,) * 3


@pytest.mark.parametrize(
    ("draws", "pretrained", "share"),
    [(TRAINED, None, 1 / 8), (UNTRAINED, None, 1), (TRAINED, False, 1), (UNTRAINED, True, 1 / 8)],
)
def test_pretrained_weights_stray_an_eighth_as_far(draws, pretrained, share):
    assert settled(matrices(draws), pretrained=pretrained)[0] == pytest.approx(share, 0.1)


@pytest.mark.parametrize("draws", [TRAINED, UNTRAINED])
def test_info_tells_what_the_first_check_found(draws):
    tx, params = nmlr.auto(optax.sgd(1.0)), matrices(draws)
    info = nmlr.info(tx.check(params, tx.init(params), 1.0)[1])
    assert info.pretrained == ("pretrained" in str(info)) == (draws is TRAINED)


def test_weights_that_are_loaded_after_init_count():
    assert settled(matrices(TRAINED), matrices(UNTRAINED))[0] == pytest.approx(1 / 8, 0.1)


def test_a_fresh_head_on_a_frozen_backbone_gets_the_full_rate():
    head_only = jnp.array([0, 0, 1.0])[:, None, None]
    assert settled(matrices(TRAINED), sizes=head_only)[0] == pytest.approx(1, 0.1)


def test_weights_that_grow_heavy_tails_in_the_run_are_not_pretrained():
    uneven = np.random.default_rng(0).uniform(size=SHAPE).astype("float32")
    share, trained = settled(matrices(UNTRAINED, size=1e-3), sizes=uneven)
    assert trained and share == pytest.approx(1, 0.1)
