"""A revert restores the whole model; what it cannot restore is reported."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmlr
from tests.support import both_paths, loss, start, train


def scripted(inner, **options):
    """Checks at steps 1, 4, 8, ...; the value is the held-out data."""
    return nmlr.nonmonotone(inner, every=4, history=3, heldout_fn=lambda *args: args[-1], **options)


def stepping(tx):
    @jax.jit
    def step(params, state, grads, value=0.0, **keywords):
        updates, state = tx.update(grads, state, params, heldout_data=value, **keywords)
        return optax.apply_updates(params, updates), state

    return step


PLAIN = scripted(optax.sgd(1.0))
PLAIN_STEP = stepping(PLAIN)
AUTO = nmlr.auto(optax.sgd(512.0), total_steps=400, heldout_fn=lambda _, value: value)
AUTO_STEP = stepping(AUTO)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("tx", "step"), [(PLAIN, PLAIN_STEP), (AUTO, AUTO_STEP)], ids=["plain", "auto"]
)
@given(seed=st.integers(0, 2**32 - 1))
def test_params_return_bit_for_bit_from_any_distance(tx, step, dtype, seed):
    rng, limits = np.random.default_rng(seed), jnp.finfo(dtype)

    def anywhere(top):
        exponents = rng.uniform(-12 if dtype == "float16" else -60, np.log2(top), 20_000)
        return jnp.asarray(rng.choice([-1, 1], 20_000) * 2**exponents, dtype)

    best = anywhere(float(limits.max) / 2)
    params, state = best, jax.jit(tx.init)(best)
    for value in (1.0, 0.0, 0.0, 9.0, 0.0):  # A rise that `auto` never excuses.
        params, state = step(params, state, anywhere(float(limits.max)), value)
        assert jnp.isfinite(params).all()
    np.testing.assert_array_equal(params, best)
    assert not nmlr.info(step(params, state, best)[1]).revert_failed


def test_a_revert_under_way_lands_whatever_a_saved_average_holds():
    best = jnp.float32(0.3)
    params, state = best, AUTO.init(best)
    for value in (1.0, 0.0, 0.0, 2.0):
        params, state = AUTO_STEP(params, state, jnp.float32(1e10), value)
    assert nmlr.info(state).reverting and params != best
    stale = state.average._replace(mean_model=(jnp.float32(7), None))
    assert AUTO_STEP(params, state._replace(average=stale), jnp.float32(1))[0] == best


@both_paths
@pytest.mark.parametrize("offload", [False, True])
def test_momentum_and_statistics_return(path, offload):
    tx = scripted(optax.sgd(1.0, momentum=1.0), model_state=jnp.float32(0), offload=offload)
    step, zero = stepping(tx), jnp.float32(0)
    params, state = step(zero, tx.init(zero), 0.2, 2.0, model_state=0.5)
    for _ in range(2):
        params, state = step(params, state, 0.0, model_state=0.5)
    best = params
    params, state = step(params, state, 49.8, 1.0, model_state=9.0)
    for _ in range(3):
        params, state = step(params, state, 0.0, model_state=9.0)
    assert (optax.tree.get(state, "trace"), nmlr.model_state(state)) == (50, 9)

    if path == "check":
        params, state = tx.check(params, state, 3.0)
    else:
        for _ in range(2):
            params, state = step(params, state, jnp.nan, 3.0, model_state=jnp.nan)
    assert (params, nmlr.model_state(state), nmlr.best_model_state(state)) == (best, 0.5, 0.5)
    params, state = step(params, state, 0.0, 1.0, model_state=0.5)
    assert optax.tree.get(state, "trace") == jnp.float32(0.2)
    assert params == best - 0.5 * jnp.float32(0.2)


@pytest.mark.parametrize("snapshot", ["full", "params"])
def test_nan_weights_and_moments(snapshot):
    tx = nmlr.nonmonotone(optax.adam(0.1), history=3, snapshot=snapshot)
    params, state = tx.check(start(), tx.init(start()), 2.0)
    best, state = tx.check(optax.tree.scale(2, params), state, 1.0)
    nans = optax.tree.scale(jnp.nan, best)
    params, state = tx.check(nans, tx.update(nans, state, best)[1], jnp.nan)
    chex.assert_trees_all_equal(params, best)
    updates, _ = tx.update(optax.tree.ones_like(params), state, params)
    chex.assert_trees_all_close(updates, optax.tree.full_like(params, -0.05), rtol=1e-4)


@pytest.mark.parametrize("gradient", [jnp.nan, 1e25])
def test_a_poisoned_optimizer_is_never_saved_though_the_loss_falls(gradient):
    tx = nmlr.nonmonotone(optax.adam(0.1))
    params, state = tx.check(start(), tx.init(start()), 2.0)
    _, state = tx.update(optax.tree.full_like(params, gradient), state, params)
    _, state = tx.check(params, state, 1.0)
    assert (nmlr.info(state).decision, nmlr.info(state).best_value) == (nmlr.REVERT, 2)
    chex.assert_tree_all_finite(state.inner_state)


def test_params_loaded_after_init_outlive_a_nan_baseline():
    tx = nmlr.nonmonotone(optax.sgd(1.0))
    _, state = tx.check(jnp.float32(7), tx.init(jnp.float32(0)), jnp.nan)
    assert tx.check(jnp.float32(8), state, jnp.nan)[0] == 7


def test_check_ends_a_revert_that_is_under_way():
    tx = scripted(optax.sgd(1.0, momentum=0.9))
    step, params, state = stepping(tx), jnp.float32(0.3), tx.init(jnp.float32(0.3))
    for value in (1.0, 0.0, 0.0, 2.0):
        params, state = step(params, state, 1e10, value)
    assert nmlr.info(state).reverting and params != jnp.float32(0.3)
    params, state = tx.check(params, state, 1.5)
    assert (params, optax.tree.get(state, "trace")) == (jnp.float32(0.3), 0)
    assert not nmlr.info(state).reverting


def test_a_params_only_snapshot_restarts_moments_but_not_schedules():
    tx = nmlr.nonmonotone(
        optax.sgd(lambda step: 1.0 + step, momentum=0.9), snapshot="params", warmup=0
    )
    params, state = tx.check(jnp.float32(0), tx.init(jnp.float32(0)), 1.0)
    for _ in range(3):
        _, state = tx.update(jnp.float32(100), state, params)
    params, state = tx.check(params, state, 2.0)
    assert tx.update(jnp.float32(1), state, params)[0] == -0.5 * 4
    assert state.snapshot.inner_leaves == ()


def test_an_offloaded_snapshot_stays_on_the_host_and_changes_no_result():
    run = functools.partial(nmlr.nonmonotone, optax.adam(5.0), every=4, heldout_fn=loss)
    params, state = jax.jit(lambda: train(run(offload=True)))()
    assert nmlr.info(state).reverts > 0
    assert {x.sharding.memory_kind for x in jax.tree.leaves(state.snapshot)} == {"pinned_host"}
    assert nmlr.best_params(state)["w"].sharding.memory_kind == "device"
    chex.assert_trees_all_close(params, train(run())[0], atol=1e-4)


def test_random_streams_go_on():
    tx = nmlr.nonmonotone(optax.add_noise(1.0, 0.0, key=0), model_state=jax.random.key(0))
    params, state = tx.check(jnp.zeros(3), tx.init(jnp.zeros(3)), 1.0)
    first, state = tx.update(params, state, params, model_state=jax.random.key(1))
    params, state = tx.check(params, state, 2.0)
    assert nmlr.model_state(state) == jax.random.key(1)
    second, _ = tx.update(params, state, params, model_state=jax.random.key(2))
    assert not jnp.allclose(first, 2 * second)


def test_a_later_link_that_rescales_a_revert_is_reported():
    controller = nmlr.nonmonotone(optax.sgd(30.0), every=4, heldout_fn=loss)
    assert "revert_failed" in str(
        nmlr.info(train(optax.chain(controller, optax.scale(0.5)), steps=6)[1])
    )
    sound = nmlr.info(train(controller, steps=6)[1])
    assert sound.reverts == 1 and not sound.revert_failed


@pytest.mark.parametrize("gradient", [1.0, jnp.nan, 1e25])
def test_a_poisoned_earlier_link_is_reported_and_params_stay_finite(gradient):
    tx = optax.chain(optax.adam(0.1), scripted(None))
    params, state = stepping(tx)(start(), tx.init(start()), optax.tree.full_like(start(), gradient))
    chex.assert_tree_all_finite(params)
    assert ("upstream_poisoned" in str(nmlr.info({"opt": state}))) == (gradient != 1)


def test_a_loss_that_no_revert_mends_is_reported():
    tx = nmlr.nonmonotone(optax.sgd(0.1), every=4, heldout_fn=lambda _: jnp.nan)
    assert "not_recovering" in str(nmlr.info(train(tx)[1]))
