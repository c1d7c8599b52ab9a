"""`auto` with held-out data that change from check to check."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmlr
from nmlr.rules.auto_design import HISTORY
from nmlr.rules.nonmonotone import open_window
from tests.core.verdicts import decide, opened
from tests.support import STEPS, data, loss, optimised, start, train

SIZE, BUDGET, LONG = 16, 600, 60_000
TRUTH = np.linspace(-1, 1, SIZE, dtype=np.float32)


def squared_error(w, key):
    """Of a regression with unit noise, on 32 examples."""
    x = jax.random.normal(key, (32, SIZE + 1))
    return jnp.mean((x[:, 1:] @ (w - TRUTH) - x[:, 0]) ** 2)


def excess(w):
    return float(np.sum((w - TRUTH) ** 2))


def fit(seed, steady_until=0, outlier=1.0, total_steps=BUDGET, mode="min"):
    """The state when done, and the evaluations made. `outlier` scales the last check but one."""
    return _fit(seed, steady_until, outlier, total_steps, mode)  # Defaults would compile anew.


@optimised(static_argnames=("total_steps", "mode"))
def _fit(seed, steady_until, outlier, total_steps, mode):
    evaluations = jax.new_ref(0)

    def heldout_fn(w, batch):
        evaluations[...] += 1
        key, factor = batch
        return (1 if mode == "min" else -1) * factor * squared_error(w, key)

    tx = nmlr.auto(optax.sgd(0.01), total_steps=total_steps, heldout_fn=heldout_fn, mode=mode)
    train_key, heldout_key = jax.random.split(jax.random.key(seed))

    def step(carry):
        w, state = carry
        count = state.num_updates + 1
        grads = jax.grad(squared_error)(w, jax.random.fold_in(train_key, count))
        key = jax.random.fold_in(heldout_key, count * (count > steady_until))
        batch = key, jnp.where(count == 540, outlier, 1)
        updates, state = tx.update(grads, state, w, heldout_data=batch)
        return w + updates, state

    def goes_on(carry):
        return ~nmlr.info(carry[1]).done & (carry[1].num_updates < LONG)

    w = jnp.zeros(SIZE)
    return jax.lax.while_loop(goes_on, step, (w, tx.init(w)))[1], evaluations[...]


def test_a_new_batch_at_each_check_does_no_harm():
    """A batch's value varies by a quarter, some hundred times the excess that is left."""
    errors = [excess(nmlr.best_params(fit(seed)[0])) for seed in range(40)]
    assert np.mean(errors) < 0.015 and max(errors) < 0.06


@given(st.integers(0, 1000), st.sampled_from([1.0, 1e-30, 1e30]))
def test_the_best_value_is_that_of_the_best_params_on_the_last_batch(seed, outlier):
    state, evaluations = fit(seed, outlier=outlier)
    key = jax.random.fold_in(jax.random.split(jax.random.key(seed))[1], BUDGET)
    info = nmlr.info(state)
    np.testing.assert_allclose(info.best_value, squared_error(nmlr.best_params(state), key), 1e-4)
    assert evaluations == 2 * info.checks - 1


def test_steady_data_are_seldom_read_twice():
    runs = [fit(seed, steady_until=BUDGET) for seed in range(40)]
    extra = np.array([evaluations - nmlr.info(state).checks for state, evaluations in runs])
    assert extra.min() >= 1 and extra.mean() < 5


@given(st.integers(0, 1000))
def test_a_score_is_treated_as_its_negative(seed):
    best = (nmlr.best_params(fit(seed, mode=mode)[0]) for mode in ("min", "max"))
    np.testing.assert_allclose(*best, atol=1e-5)


def test_data_that_begin_to_change_late_are_noticed():
    errors = [excess(nmlr.best_params(fit(seed, steady_until=12)[0])) for seed in range(40)]
    assert np.mean(errors) < 0.015


@pytest.mark.parametrize(
    ("previous", "misses", "left", "factor"), [(1.1, 2, 2, 1), (1.0, 2, 1, 1), (1.0, 1, 0, 2)]
)
def test_without_a_budget_two_gains_make_up_for_a_miss(previous, misses, left, factor):
    window = open_window(jnp.float32(previous), HISTORY)
    state = opened(5.0, searching=False, previous_heldout=1.0, misses_in_a_row=misses)
    state = state._replace(window=window)
    state, _, scale = decide(state, 0.9, 1.0, 0.001, 5000, None, data_vary=True)
    assert (state.misses_in_a_row, scale) == (left, factor)


def test_without_a_budget_lucky_gains_do_not_keep_a_run_going():
    states = [fit(seed, total_steps=None)[0] for seed in range(10)]
    assert np.median([state.num_updates for state in states]) < 5000
    assert all(nmlr.info(state).done and excess(nmlr.best_params(state)) < 0.01 for state in states)


def test_a_value_that_ignores_the_params_is_taken_as_it_is():
    tx = nmlr.auto(optax.sgd(0.1), total_steps=STEPS, heldout_fn=lambda _, value: value)
    params = start()
    state = tx.init(params)
    for value in 2.0, 2.0, 50.0:  # The first and the third step check.
        state = tx.update(params, state, params, heldout_data=value)[1]
    assert (nmlr.info(state).best_value, nmlr.info(state).decision) == (2.0, nmlr.REVERT)


def test_data_that_are_drawn_while_tracing_serve_both_models():
    offsets = itertools.count(0, -100)
    tx = nmlr.auto(
        optax.sgd(0.1), total_steps=STEPS, heldout_fn=lambda w: loss(w, data()) + next(offsets)
    )
    assert 0 <= nmlr.info(train(tx)[1]).best_value < 0.01
