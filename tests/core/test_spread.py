"""The measure by which `auto` steers."""

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nmlr._reading import read
from nmlr._spread import Corrections


def spread_of(gaps, means):
    params = jax.tree.map(jnp.add, means, gaps)
    return read(means, params, Corrections()).spread.relative


SIGNS = jnp.tile(jnp.array([1.0, -1.0]), (32, 16))  # At right angles to a constant matrix.


@given(st.floats(0.02, 0.25))
def test_small_initial_weights_count_as_those_of_the_usual_size(size):
    assert spread_of(0.01 * SIGNS, jnp.full((32, 32), size)) == pytest.approx(0.01 / 0.25, 1e-3)


@given(st.floats(0.25, 1e6))
def test_large_weights_count_as_they_are(size):
    assert spread_of(0.01 * size * SIGNS, jnp.full((32, 32), size)) == pytest.approx(0.01, 1e-3)


@given(st.floats(-6, 3), st.floats(-6, 3))
def test_each_matrix_strays_by_its_own_size_whatever_the_others_are(first, second):
    means = [jnp.full((32, 32), 10.0**exponent) for exponent in (first, second, 0)]
    params = [mean * (1 + own * SIGNS) for mean, own in zip(means, (0.02, 0.08, 0), strict=True)]
    assert read(means, params, Corrections()).by_matrix == pytest.approx(0.04, 1e-3)
    assert read(means, params, Corrections(heed_matrices=False)).by_matrix == 0


@pytest.mark.parametrize(
    ("mean", "gap"),
    [(jnp.ones((4, 32)), SIGNS[:4]), (jnp.ones(1024), SIGNS.ravel()), (jnp.ones((32, 32)), 1)],
    ids=["biases of heads", "vector", "growing"],
)
def test_only_a_matrix_that_wanders_has_a_spread_of_its_own(mean, gap):
    assert read(mean, mean + 0.1 * gap, Corrections()).by_matrix == 0


@pytest.mark.parametrize("creep", [0, 1e-6, 1e-4])
def test_a_leaf_that_hardly_moves_hardly_lowers_the_spread(creep):
    means = [jnp.ones((32, 32)), jnp.full((32, 32), 3.0)]
    assert spread_of([0.1 * SIGNS, creep * SIGNS], means) == pytest.approx(0.1, 0.01)


@given(st.floats(-22, 18), st.floats(-22, 18))
def test_the_spread_is_finite_at_any_magnitude(log_gap, log_size):
    gaps = [jnp.array([10.0**log_gap, 0]), jnp.zeros(2)]
    assert 0 <= spread_of(gaps, [jnp.array([0, 10.0**log_size]), jnp.ones(2)]) < jnp.inf
    mean = jnp.full((32, 32), 10.0**log_size)
    assert 0 <= read(mean, mean + 10.0**log_gap * SIGNS, Corrections()).by_matrix < jnp.inf


@pytest.mark.parametrize(("mask", "decay"), [(-100, 0), (-1e4, 0), (-jnp.inf, 0), (-1e9, 1e6)])
def test_a_mask_is_left_out(mask, decay):
    gaps, means = jnp.array([0.1, -0.1, decay]), jnp.array([1, 1, mask], float)
    assert spread_of(gaps, means) == pytest.approx(0.1, 1e-3)


def test_the_certain_spread_counts_a_small_vector_as_ones():
    means = jnp.full(32, 0.01)
    both = read(means, means + 0.001 * SIGNS[0], Corrections()).spread
    assert both == pytest.approx((0.1, 0.001, 0.001), 1e-3)


@pytest.mark.parametrize(
    ("mean", "param", "sampled", "expected"),
    [(2, 2.2, True, 0.1), (2, 2, True, 0), (2, 2, False, 1), (1e9, 3e9, True, 1)],
    ids=["straight", "at rest", "no average yet", "blown up"],
)
def test_the_undiscounted_spread_is_small_only_if_the_motion_is(mean, param, sampled, expected):
    spread = read(jnp.float32(mean), jnp.float32(param), Corrections(), sampled).spread
    assert (spread.relative, spread.undiscounted) == pytest.approx((0, expected), 1e-3)


@given(st.floats(-5, -3))
def test_a_bias_that_leaps_from_zero_does_not_make_the_matrices_sluggish(log_creep):
    means, creep = [jnp.ones((32, 32)), jnp.full(32, 0.01)], 10.0**log_creep
    # Over the matrix's size. Over its own, the bias strays by 0.3.
    expected = (creep**2 + 0.003**2 / 32) ** 0.5
    assert spread_of([creep * SIGNS, 0.003 * SIGNS[0]], means) == pytest.approx(expected, 0.01)


def test_params_without_a_floating_point_leaf_have_no_spread():
    counts = [jnp.arange(3)]
    assert read(counts, counts, Corrections()).spread.relative == 0
