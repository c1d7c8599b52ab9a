"""`auto` under optimizers that remember their first steps: its restarts, LAMB and LARS."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmlr
from tests.core.verdicts import verdict
from tests.support import scan


@pytest.mark.parametrize(
    ("values", "spread", "expected"),
    [
        ((10, 10, 9.95), 0.001, (nmlr.REVERT, 16)),
        ((-10, -10, -10.05), 0.001, (nmlr.REVERT, 16)),
        ((10, 10, 9.8), 0.001, (nmlr.KEEP, 4)),
        ((10, 9.8, 9.85), 0.001, (nmlr.KEEP, 4)),
        ((10, 10, 10.2), 0.001, (nmlr.KEEP, 4)),
        ((10, 10, 9.95), 0.01, (nmlr.KEEP, 2)),
        ((10, 10, 10), 0.0, (nmlr.KEEP, 16)),
    ],
    ids=["futile", "negative", "gains", "has gained", "excused", "moves", "accumulating"],
)
def test_only_a_trial_that_hardly_moves_the_params_or_the_value_is_undone(values, spread, expected):
    assert verdict(values, spread, 90, 9000, True) == expected


@pytest.mark.parametrize(
    ("step", "total_steps", "pretrained"),
    [(2700, 9000, False), (90, 9000, True), (7, 799, False)],
    ids=["the search is over", "pretrained", "short trials"],
)
def test_when_a_futile_trial_stands(step, total_steps, pretrained):
    values = 10, 10, 9.95
    assert verdict(values, 0.001, step, total_steps, True, pretrained=pretrained)[0] == nmlr.KEEP


def test_a_rate_that_no_scale_can_raise_enough_still_trains():
    tx = nmlr.auto(optax.sgd(1e-12), heldout_fn=lambda w: w)

    def step(w, state):
        updates, state = tx.update(jnp.float32(1), state, w)
        return w + updates, state

    w = jnp.float32(1)
    assert nmlr.best_params(scan(step, w, tx.init(w), 2000)[1]) < 0.98


@functools.partial(jax.jit, static_argnums=0)
def error_under(optimizer, rate, offset=0.0):
    """The biases must grow from zero, and LAMB and LARS move each leaf by a share of its size."""
    keys = jax.random.split(jax.random.key(0), 3)
    x = jax.random.normal(keys[0], (2048, 4))
    y = jnp.tanh(2 * x[:, 0]) + jnp.tanh(2 * x[:, 1]) + offset

    def objective(params, rows=slice(None)):
        first, bias, second = params
        return jnp.mean((jax.nn.relu(x[rows] @ first + bias) @ second - y[rows]) ** 2)

    def step(params, state):
        rows = (32 * state.num_updates + jnp.arange(32)) % 2048
        updates, state = tx.update(jax.grad(objective)(params, rows), state, params)
        return optax.apply_updates(params, updates), state

    tx = nmlr.auto(optimizer(rate), total_steps=1000, heldout_fn=objective)
    first, second = jax.random.normal(keys[1], (4, 32)) / 2, jax.random.normal(keys[2], (32,)) / 6
    params = first, jnp.zeros(32), second
    return nmlr.info(scan(step, params, tx.init(params), 1000)[1]).best_value


@given(st.floats(-7, 0))
def test_lamb_grows_its_biases_from_any_starting_rate(exponent):
    assert error_under(optax.lamb, 10.0**exponent) < 0.01


def test_the_first_leap_of_a_bias_under_lars_does_not_end_the_search():
    errors = [error_under(optax.lars, 10 ** (quarter / 4), 3.0) for quarter in range(-8, 13)]
    assert max(errors) < 0.01
