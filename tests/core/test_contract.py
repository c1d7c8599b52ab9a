"""What every rule owes its users, in every way that JAX runs code."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import nmlr
from nmlr import _trees
from tests.support import STEPS, each_rule, loss, main_rules, scan, start, stepper, train, unstable


def types(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), tree)


@each_rule
def test_eager_jit_and_scan_agree_and_converge(rule):
    tx, traces = unstable(rule, heldout_fn=loss), []
    assert isinstance(tx, optax.GradientTransformationExtraArgs)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def jitted(params, state):
        traces.append(None)
        return stepper(tx)(params, state)

    eager = start(), tx.init(start())
    params = start()
    carry = params, tx.init(params)
    for _ in range(30):
        eager, carry = stepper(tx)(*eager), jitted(*carry)
    kept, report = nmlr.best_params(carry[1]), nmlr.info(carry[1])
    assert report.reverts > 0
    chex.assert_trees_all_close(eager, carry, rtol=2e-3, atol=1e-4)
    chex.assert_trees_all_close(train(tx, steps=30), carry, rtol=2e-3, atol=1e-4)

    for _ in range(STEPS - 30):
        carry = jitted(*carry)
    assert len(traces) == 1
    assert loss(kept) == pytest.approx(float(report.best_value), rel=1e-4)  # Both outlive donation.
    assert loss(nmlr.best_params(carry[1])) < 0.7 * loss(start())


@each_rule
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_types_are_stable_under_strict_promotion(rule, dtype):
    with jax.enable_x64(dtype == "float64"), jax.numpy_dtype_promotion("strict"):
        tx, params = unstable(rule, heldout_fn=loss), start(dtype)
        state = tx.init(params)
        updates, stepped = jax.eval_shape(tx.update, params, state, params)
        checked = jax.eval_shape(tx.check, params, state, 1.0)
        assert types((updates, stepped)) == types(checked) == types((params, state))
        assert nmlr.info(state).scale.dtype == ("float64" if dtype == "float64" else "float32")


@each_rule
def test_check_is_exact_and_safe_against_donation(rule):
    tx = unstable(rule, heldout_fn=loss)
    for check in (tx.check, jax.jit(tx.check, donate_argnums=(0, 1))):
        params = start()
        params, state = check(params, tx.init(params), 1.0)
        params, state = check(jax.tree.map(lambda x: x * jnp.nan, params), state, jnp.nan)
        chex.assert_trees_all_equal(params, start())
        buffers = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves((params, state))]
        assert len(set(buffers)) == len(buffers)


@each_rule
def test_other_keywords_reach_the_inner_optimizer_and_ours_do_not(rule):
    def update(updates, state, params=None, *, value):
        return optax.tree.scale(value, updates), state

    inner = optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
    tx = optax.chain(optax.clip(1.0), rule(inner, every=4))
    updates, state = tx.update(start(), tx.init(start()), start(), heldout_fn=loss, value=3.0)
    chex.assert_trees_all_close(
        updates, optax.tree.scale(3 * nmlr.info(state).scale, start()), rtol=1e-5
    )


@each_rule
def test_init_takes_shapes_alone(rule):
    tx = unstable(rule, heldout_fn=loss)
    assert types(tx.init(jax.eval_shape(start))) == types(tx.init(start()))


@each_rule
@pytest.mark.parametrize("offload", [False, True])
def test_step_lowers_for_gpu_and_tpu_without_host_callbacks(rule, offload):
    tx = unstable(rule, heldout_fn=loss, offload=offload)
    exported = jax.export.export(jax.jit(stepper(tx)), platforms=["cuda", "tpu"])
    module = exported(start(), tx.init(start())).mlir_module()
    assert "stablehlo.case" in module
    assert not re.search(r"custom_call @\w*callback|stablehlo.send", module)


@main_rules
def test_debug_modes_find_nothing(rule):
    tx = rule(optax.sgd(0.1), every=4, heldout_fn=loss)
    with jax.debug_nans(True), jax.debug_infs(True):
        carry = start(), tx.init(start())
        for _ in range(5):
            carry = stepper(tx)(*carry)
        assert nmlr.info(carry[1]).checks > 1


@main_rules
def test_vmap_lanes_are_independent_and_evaluate_only_at_checks(rule):
    calls = []

    def counted(params):
        jax.debug.callback(lambda: calls.append(None))
        return loss(params)

    def run(rate, heldout_fn):
        tx = rule(optax.sgd(rate), every=10, heldout_fn=heldout_fn)
        return scan(stepper(tx), start(), tx.init(start()), 40)

    rates = jnp.array([0.01, 30.0])
    states = jax.vmap(lambda _: rule(optax.sgd(1.0), every=10).init(start()))(rates)

    def lane(rate, state):
        return scan(
            stepper(rule(optax.sgd(rate), every=10, heldout_fn=counted)), start(), state, 40
        )

    params, states = jax.vmap(lane)(rates, states)
    jax.effects_barrier()
    assert len(calls) <= nmlr.info(states).checks.sum() and len(calls) < 30
    for index, rate in enumerate(rates):
        alone, state = run(rate, loss)
        chex.assert_trees_all_close(
            jax.tree.map(lambda x, i=index: x[i], params), alone, rtol=1e-3, atol=1e-4
        )
        assert nmlr.info(states).reverts[index] == nmlr.info(state).reverts


@main_rules
def test_complex_integer_and_absent_leaves(rule):
    params = {"z": jnp.array([1 + 2j]), "n": jnp.int32(3), "absent": None}

    def size(params):
        return jnp.abs(params["z"][0]) ** 2

    def step(params, state):
        grads = {"z": 2 * params["z"], "n": jnp.int32(0), "absent": None}
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    tx = rule(optax.sgd(3.0), every=4, heldout_fn=size)
    params, state = scan(step, params, tx.init(params))
    assert size(params) < 1e-3 and params["n"] == 3 and nmlr.info(state).reverts > 0


def test_a_scale_of_one_leaves_the_inner_optimizer_as_it_is():
    wrapped = nmlr.nonmonotone(optax.adam(0.05), every=5, heldout_fn=loss)
    chex.assert_trees_all_close(
        train(wrapped, steps=20)[0], train(optax.adam(0.05), steps=20)[0], atol=1e-6
    )


def test_check_outlives_a_trip_through_a_pytree():
    tx = jax.tree.map(lambda leaf: leaf, nmlr.nonmonotone(optax.sgd(1.0)))
    assert nmlr.info(tx.check(0.0, tx.init(0.0), 2.0)[1]).best_value == 2


def test_a_run_can_be_differentiated():
    def final_loss(rate, wrap):
        return loss(train(wrap(optax.sgd(rate)), steps=6)[0])

    wrap = functools.partial(nmlr.nonmonotone, every=2, heldout_fn=loss)
    assert jax.grad(final_loss)(0.1, wrap) == pytest.approx(
        float(jax.grad(final_loss)(0.1, lambda tx: tx)), rel=1e-4
    )


def extra_scratch(rule, inner, mapped=lambda function: function, lanes=()):
    """Temporary memory of a step beyond the bare optimizer's, in copies of the params.

    A GPU updates leaves of one shape in one kernel, so the gradients' one copy is not counted.
    """
    params = [jnp.zeros((*lanes, 256, 256))] * 8

    def objective(params):
        return functools.reduce(lambda x, w: jnp.tanh(x @ w), params, jnp.ones((4, 256))).sum()

    def scratch(tx):
        def step(params, state):
            updates, state = tx.update(jax.grad(objective)(params), state, params)
            return optax.apply_updates(params, updates), state

        jitted = jax.jit(mapped(step), donate_argnums=(0, 1))
        compiled = jitted.lower(params, mapped(tx.init)(params)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    extra = scratch(rule(inner, every=10, heldout_fn=objective)) - scratch(inner)
    return extra / sum(w.nbytes for w in params) - (jax.default_backend() == "gpu")


@main_rules
@pytest.mark.parametrize("inner", [optax.sgd(0.1), optax.adam(0.1)], ids=["sgd", "adam"])
def test_a_step_needs_little_scratch_memory(rule, inner):
    assert extra_scratch(rule, inner) <= 0.35


@main_rules
def test_lanes_copy_no_state_to_choose_between_checking_and_not(rule):
    assert extra_scratch(rule, optax.adam(0.1), jax.vmap, lanes=(2,)) <= 0.35


@each_rule
def test_a_step_between_checks_meets_one_branch(rule):
    tx = unstable(rule, heldout_fn=loss)
    text = jax.jit(stepper(tx)).lower(start(), tx.init(start())).compile().as_text()
    assert text[text.index("\nENTRY") :].count(" conditional(") == 1


@main_rules
def test_leaves_of_one_shape_share_the_tracing_of_their_update(rule, monkeypatch):
    widened, seen = _trees.widened, []
    monkeypatch.setattr(
        _trees, "widened", lambda leaf: seen.append(jnp.shape(leaf)) or widened(leaf)
    )
    tx = rule(optax.adam(0.1), every=4, heldout_fn=lambda params: params[0].sum())
    params = [jnp.ones(37), *[jnp.ones(41)] * 5]
    jax.eval_shape(tx.update, params, jax.eval_shape(tx.init, params), params)
    assert seen.count((41,)) == seen.count((37,)) > 0
