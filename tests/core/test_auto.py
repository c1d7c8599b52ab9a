"""What `auto` promises beyond the contract of all rules."""

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmlr
from tests.support import letters, loss, scan, start, stepper, train


@jax.jit
def final_loss(rate):
    return nmlr.info(
        train(nmlr.auto(optax.sgd(rate), total_steps=400, heldout_fn=loss), steps=400)[1]
    ).best_value


@given(st.floats(-4, 3))
def test_any_starting_rate_converges(exponent):
    assert final_loss(10.0**exponent) < 1e-4 * loss(start())


def test_a_score_is_treated_as_its_negated_loss():
    def run(**options):
        return train(nmlr.auto(optax.sgd(1.0), total_steps=200, **options))[0]["w"]

    assert (run(heldout_fn=loss) == run(heldout_fn=lambda p: -loss(p), mode="max")).all()


def test_search_then_tracking():
    tx = nmlr.auto(optax.sgd(1.0), total_steps=1000)
    state, infos = tx.init(0.0), []
    for value in (10, 9.99, 9, 7, 8, 6, 5, 5.5, 9):
        _, state = tx.check(0.0, state, value)
        infos.append(nmlr.info(state))
    assert letters(infos) == "KKKRKKCR"
    settled = 16 / 4
    expected = [1, 8, 16, 32, settled, settled, 5, 3.5, 1.75]
    assert [512 * float(info.scale) for info in infos] == pytest.approx(expected)


def test_a_plateau_neither_ends_the_search_nor_lowers_the_rate():
    tx = nmlr.auto(optax.sgd(1.0), total_steps=1000)
    state, scales = tx.init(0.0), []
    for value in (10, 8, *[8.001] * 5, 9, *[8.001] * 3):
        _, state = tx.check(0.0, state, value)
        scales.append(512 * float(nmlr.info(state).scale))
    assert scales == [1, 2, 4, 8, 16, 32, 64, 4, 4, 5, 6.25]


@pytest.mark.parametrize("momentum", [0.9, 0.99])
def test_statistics_that_settle_into_a_higher_loss_do_not_stop_the_search(momentum):
    def step(w, state):
        settled = 1 - momentum * (1 - nmlr.model_state(state))
        updates, state = tx.update(2 * w, state, w, model_state=settled)
        return w + updates, state

    tx = nmlr.auto(
        optax.sgd(1e-3),
        total_steps=1000,
        model_state=jnp.float32(0),
        heldout_fn=lambda w, settled: (1 + settled) * w**2,
    )
    w = jnp.float32(1)
    assert nmlr.info(scan(step, w, tx.init(w), 1000)[1]).best_value < 1e-6


def test_a_rate_that_would_kill_the_network_is_never_reached_unjudged():
    x = jax.random.normal(jax.random.key(0), (128, 8))
    labels = (x[:, 0] * x[:, 1] > 0).astype(int)
    params = [
        jax.random.normal(jax.random.key(i), s) / 3
        for i, s in enumerate([(8, 16), (16, 16), (16, 2)])
    ]

    def objective(w):
        logits = jax.nn.relu(jax.nn.relu(x @ w[0]) @ w[1]) @ w[2]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(params, state):
        updates, state = tx.update(jax.grad(objective)(params), state, params)
        return optax.apply_updates(params, updates), state

    tx = nmlr.auto(optax.adam(10.0), total_steps=500, heldout_fn=objective)
    assert objective(nmlr.best_params(scan(step, params, tx.init(params), 500)[1])) < 0.1 * jnp.log(
        2
    )


@pytest.mark.parametrize("total_steps", [2, 7, 101])
def test_the_budget_ends_on_a_check_and_later_steps_move_nothing(total_steps):
    tx = nmlr.auto(optax.sgd(1.0), total_steps=total_steps, heldout_fn=loss)
    params, state = train(tx, steps=total_steps)
    info = nmlr.info(state)
    assert info.check_step == total_steps and info.done
    settled, state = scan(stepper(tx), params, state, 2)
    assert nmlr.info(state).scale == 0
    assert (stepper(tx)(settled, state)[0]["w"] == settled["w"]).all()


def test_a_check_judges_the_average_since_the_last():
    tx = nmlr.auto(optax.sgd(512.0), total_steps=400, heldout_fn=lambda w: w)
    params, state = jnp.float32(10), tx.init(jnp.float32(10))
    for _ in range(4):
        updates, state = tx.update(jnp.float32(1), state, params)
        params += updates
    assert nmlr.info(state).value == nmlr.best_params(state) == (9 + 8 + 7) / 3


def test_without_a_budget_it_anneals_when_progress_stalls():
    def step(carry, key):
        w, state = carry
        updates, state = tx.update(2 * w + jax.random.normal(key, w.shape), state, w)
        return (w + updates, state), nmlr.info(state)

    tx = nmlr.auto(optax.sgd(1e-3), heldout_fn=lambda w: 1 + jnp.mean(w**2))
    w = jnp.full(20, 5.0)
    _, infos = jax.lax.scan(step, (w, tx.init(w)), jax.random.split(jax.random.key(0), 20_000))
    assert infos.done[-1] and not infos.done[200]
    assert infos.scale[-1] < 0.01 * infos.scale.max() and infos.best_value[-1] < 1.01
    assert infos.checks[-1] < 100
