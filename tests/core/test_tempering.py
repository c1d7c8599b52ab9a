"""What `auto` does to single elements of an update, and what it finds out about the inner first."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmlr
from nmlr._probes import momentum_flags
from nmlr._state import INNER_LAGS, INNER_PROMPT, INNER_SLOW
from tests.support import loss, scan, start

WARMUP = optax.linear_schedule(0, 0.1, 1000)
AVERAGED = optax.stateless(lambda grads, _: jax.lax.pmean(grads, "replicas"))
MATRIX_AND_VECTOR = {"w": jnp.ones((3, 3)), "b": jnp.ones(3)}
KINDS = {
    "sgd": (optax.sgd(0.1), INNER_PROMPT),
    "clipped sgd": (optax.chain(optax.clip_by_global_norm(1), optax.sgd(WARMUP)), INNER_PROMPT),
    "rmsprop": (optax.rmsprop(0.1), INNER_PROMPT),
    "nesterov": (optax.sgd(1e-9, 0.9, nesterov=True), INNER_LAGS),
    "adamw": (optax.adamw(WARMUP), INNER_LAGS),
    "injected": (optax.inject_hyperparams(optax.adam)(0.1), INNER_LAGS),
    "part frozen": (
        optax.partition({"w": optax.adam(0.1), "b": optax.set_to_zero()}, {"w": "w", "b": "b"}),
        INNER_LAGS,
    ),
    "momentum 0.95": (optax.sgd(0.1, 0.95), INNER_LAGS),
    "momentum after normalising": (optax.rmsprop(0.1, momentum=0.9), INNER_LAGS),
    "flattened lion": (optax.flatten(optax.lion(0.1)), INNER_LAGS | INNER_SLOW),
    "nesterov 0.98": (optax.sgd(0.1, 0.98, nesterov=True), INNER_LAGS | INNER_SLOW),
    "clipped lion": (
        optax.chain(optax.clip_by_global_norm(1), optax.lion(WARMUP)),
        INNER_LAGS | INNER_SLOW,
    ),
    "ascent": (optax.adam(-0.1), 0),
    "part ascent": (
        optax.partition({"w": optax.adam(0.1), "b": optax.adam(-0.01)}, {"w": "w", "b": "b"}),
        0,
    ),
    "accumulating": (optax.MultiSteps(optax.adam(0.1), 2), 0),
    "noisy": (optax.chain(optax.add_noise(1e-6, 0, key=0), optax.adam(WARMUP)), 0),
    "needs keywords": (optax.lbfgs(), 0),
    "needs an axis": (optax.chain(AVERAGED, optax.adam(WARMUP)), 0),
}


@pytest.mark.parametrize("name", KINDS)
def test_the_kind_of_inner_optimizer(name):
    inner, kind = KINDS[name]
    assert momentum_flags(inner, MATRIX_AND_VECTOR) == kind


def test_an_inner_optimizer_with_a_collective_and_a_schedule_can_be_initialised():
    tx = nmlr.nonmonotone(optax.chain(AVERAGED, optax.adam(WARMUP)))
    assert tx.init(start()).warmup_end == 0


def test_replicas_agree_if_the_inner_optimizer_averages_their_gradients():
    inner = optax.chain(AVERAGED, optax.adam(0.1))
    tx = nmlr.auto(inner, total_steps=100, heldout_fn=loss, axis_name="replicas")

    def first_updates(gradient):
        return tx.update(optax.tree.full_like(start(), gradient), tx.init(start()), start())[0]["w"]

    ours, theirs = jax.pmap(first_updates, "replicas")(jnp.array([3.0, -1.0]))
    assert ours.all() and (ours == theirs).all()


def factors(inner, params, grads, step, total_steps=3200):
    """The updates at `step` over the scaled inner ones, after one gradient of ones."""
    tx = nmlr.auto(inner, total_steps=total_steps)
    _, state = tx.update(jnp.ones_like(params), tx.init(params), params, heldout_fn=lambda _: 0.0)
    state = state._replace(num_updates=jnp.int32(step - 1))
    plain = inner.update(grads, state.inner_state, params)[0] * nmlr.info(state).scale
    return tx.update(grads, state, params, heldout_fn=lambda _: 0.0)[0] / plain


@pytest.mark.parametrize(("step", "uphill"), [(9, (9 / 800) ** 2), (401, 0.2513), (801, 1)])
def test_momentum_is_damped_uphill_at_first(step, uphill):
    got = factors(optax.sgd(0.1, 0.9), jnp.ones(3), jnp.array([0.5, 0, -0.5]), step)
    assert got.tolist() == pytest.approx([1, 1, uphill], 1e-3)


@pytest.mark.parametrize(("rate", "total_steps"), [(-0.1, 3200), (0.1, 3201), (0.1, None)])
def test_ascent_and_long_runs_are_not_damped(rate, total_steps):
    got = factors(optax.sgd(rate, 0.9), jnp.ones(2), jnp.array([0.5, -0.5]), 9, total_steps)
    assert got.tolist() == pytest.approx([1, 1])


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def first_step(weight, wanted, shape, dtype):
    tx = nmlr.auto(optax.sgd(512.0), total_steps=100, heldout_fn=lambda _: 0.0)
    params = jnp.full(shape, weight, dtype)
    return tx.update(jnp.full(shape, -wanted, dtype), tx.init(params), params)[0].ravel()[0]


@given(st.floats(-50, 50), st.floats(-6, 3), st.sampled_from([-1, 1]))
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-5), ("bfloat16", 0.02)])
@pytest.mark.parametrize(("shape", "usual"), [((4,), 1), ((8, 128), (2 / 32) ** 0.5)])
def test_a_long_step_keeps_a_fifth_of_its_excess(shape, usual, dtype, error, weight, power, sign):
    wanted, free = 10.0**power, 0.03 * max(abs(weight), usual)
    expected = sign * min(wanted, free + (wanted - free) / 5)
    assert float(first_step(weight, sign * wanted, shape, dtype)) == pytest.approx(expected, error)


def test_a_complex_step_is_not_limited():
    assert first_step(0, 3 + 4j, (2,), "complex64") == 3 + 4j


def test_the_limit_anneals_with_the_rate():
    early, late = (
        factors(optax.sgd(512.0), jnp.ones(1), jnp.ones(1), step)[0] for step in (9, 2401)
    )
    assert late == pytest.approx(float(early) / 2, 1e-4)


@pytest.mark.parametrize(
    ("momentum", "total_steps", "push"),
    [(None, 300, 0.75), (1e-6, 300, 0.75 * 176 / 800), (0.99, None, 0.3 * 176 / 800)],
)
def test_the_push_makes_way_for_the_inner_momentum(momentum, total_steps, push):
    tx = nmlr.auto(optax.sgd(1e-3, momentum), total_steps=total_steps, heldout_fn=lambda _: 0.0)
    w = jnp.float32(0)
    _, state = tx.update(w, tx.init(w), w)
    updates, state = tx.update(w + 1e-9, state._replace(num_updates=jnp.int32(175)), w + 1)
    lead, weight = 1 - state.average.mean_model[0], 2 / (176 / 18)
    assert updates / lead == pytest.approx(push * weight / (1 - weight), 1e-4)


def test_weights_that_are_seldom_seen_still_learn():
    goals = jax.random.normal(jax.random.key(0), (300, 2))

    def step(table, state):
        rows = (10 * state.num_updates + jnp.arange(10)) % 300
        grads = jax.grad(lambda table: jnp.mean((table - goals)[rows] ** 2))(table)
        updates, state = tx.update(grads, state, table)
        return table + updates, state

    tx = nmlr.auto(optax.sgd(1.0), total_steps=900, heldout_fn=lambda t: jnp.mean((t - goals) ** 2))
    table = jnp.zeros_like(goals)
    assert nmlr.info(scan(step, table, tx.init(table), 900)[1]).best_value < 0.01
