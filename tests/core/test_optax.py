"""nmlr around optax's optimizers and wrappers."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import nmlr
from tests.support import (
    RULES,
    at_full_rate,
    both_paths,
    cases_by_rule,
    loss,
    scan,
    start,
    stepper,
    train,
)

INNERS = {
    "MultiSteps": lambda: optax.MultiSteps(optax.sgd(5.0), 2),
    "partition": lambda: optax.partition({0: optax.adam(5.0), 1: optax.sgd(5.0)}, {"w": 0, "b": 1}),
    "masked": lambda: optax.masked(optax.sgd(5.0), {"w": True, "b": True}),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(learning_rate=5.0),
    "apply_if_finite": lambda: optax.apply_if_finite(optax.sgd(5.0), 3),
    "flatten": lambda: optax.flatten(optax.adam(5.0)),
    "adagrad": lambda: optax.adagrad(50.0),
    "adadelta": lambda: optax.adadelta(2000.0),
    "muon": lambda: optax.contrib.muon(10.0),
}


USUAL_INNERS = {
    "nonmonotone": INNERS.keys() - {"masked", "adadelta", "adagrad"},
    "auto": {"MultiSteps", "partition"},
}


@pytest.mark.parametrize(("rule", "name"), cases_by_rule(USUAL_INNERS, INNERS))
def test_too_high_a_rate_is_mended(rule, name):
    _, state = train(at_full_rate(RULES[rule], INNERS[name](), every=8, heldout_fn=loss))
    assert nmlr.info(state).reverts > 0 and not nmlr.info(state).revert_failed
    assert loss(nmlr.best_params(state)) < 0.05 * loss(start())


def test_a_state_that_holds_inf_by_design_is_healthy():
    inner = optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(accumulation_size=100))
    _, state = train(nmlr.nonmonotone(inner, every=4, heldout_fn=loss), steps=20, value=1.0)
    assert optax.tree.get(state, "best_value") == jnp.inf
    assert nmlr.info(state).reverts == 0


@pytest.mark.parametrize(
    "inner",
    [
        optax.lbfgs(),
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(10, store_grad=True)),
    ],
    ids=["lbfgs", "backtracking"],
)
def test_line_searches_never_reuse_a_stale_gradient(inner):
    tx = nmlr.nonmonotone(inner, every=3, history=1)

    @jax.jit
    def step(params, state, penalty):
        value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
        updates, state = tx.update(
            grad,
            state,
            params,
            value=value,
            grad=grad,
            value_fn=loss,
            heldout_fn=lambda params: loss(params) + penalty,
        )
        return optax.apply_updates(params, updates), state, grad

    params, state = start(), tx.init(start())
    for index in range(1, 30):
        expected = jax.grad(loss)(params)
        params, state, grad = step(params, state, 100.0 * (index == 3))
        chex.assert_trees_all_close(grad, expected, atol=1e-4)
    assert nmlr.info(state).reverts >= 1 and loss(params) < 0.01 * loss(start())


@both_paths
def test_no_accumulated_gradient_from_the_rejected_point_is_applied(path):
    tx = nmlr.nonmonotone(optax.MultiSteps(optax.sgd(1.0), 4), history=3, every=6)
    params, state = jnp.float32(0), tx.init(jnp.float32(0))

    def advance(steps, grad, value=3.0):
        nonlocal params, state
        for _ in range(steps):
            updates, state = tx.update(jnp.float32(grad), state, params, heldout_fn=lambda _: value)
            params += updates

    advance(4, 1.0, value=2.0)
    params, state = tx.check(params, state, 1.0)
    advance(1, 1000.0)
    if path == "check":
        params, state = tx.check(params, state, 3.0)
        advance(4, 2.0, value=1.0)
    else:
        advance(2, 1000.0)
        advance(4, 2.0)
    assert (params, nmlr.info(state).reverts) == (-1 - 0.5 * 2, 1)


def test_hyperparameters_can_be_read_set_and_injected():
    tx = nmlr.nonmonotone(optax.inject_hyperparams(optax.sgd)(learning_rate=0.1))
    state = optax.tree.set(tx.init(start()), learning_rate=jnp.float32(0.5))
    assert optax.tree.get(state, "learning_rate") == 0.5
    assert optax.tree.get(nmlr.nonmonotone(optax.adam(1.0)).init(start()), "count") == 0

    def make(rate, factor):
        return nmlr.nonmonotone(optax.sgd(rate), factor=factor, every=4)

    injected = train(optax.inject_hyperparams(make)(8.0, 0.25), steps=20, heldout_fn=loss)
    chex.assert_trees_all_close(
        injected[0], train(make(8.0, 0.25), steps=20, heldout_fn=loss)[0], atol=1e-5
    )


WARMUP = optax.warmup_cosine_decay_schedule(0.0, 1e-4, 100, 1000)


@pytest.mark.parametrize(
    ("rule", "inner", "options"),
    [
        (nmlr.nonmonotone, optax.adamw(WARMUP), {}),
        (nmlr.newbob, optax.sgd(WARMUP), {}),
        (nmlr.nonmonotone, optax.inject_hyperparams(optax.sgd)(WARMUP), {}),
        (nmlr.nonmonotone, optax.MultiSteps(optax.sgd(optax.linear_schedule(0, 1e-4, 50)), 2), {}),
        (nmlr.nonmonotone, optax.sgd(1e-5), {"warmup": 100}),
    ],
    ids=["adamw", "newbob", "injected", "accumulated", "stated"],
)
def test_slow_progress_cuts_only_after_the_warmup(rule, inner, options):
    tx = rule(inner, every=4, heldout_fn=loss, **options)
    run = jax.jit(lambda *carry: scan(stepper(tx), *carry, 96))
    params, state = run(start(), tx.init(start()))
    assert nmlr.info(state).scale == 1 and not nmlr.info(state).done
    assert nmlr.info(run(params, state)[1]).scale < 1


def test_a_decaying_schedule_is_no_warmup():
    inner = optax.sgd(optax.cosine_decay_schedule(1e-5, 1000))
    assert nmlr.info(train(nmlr.nonmonotone(inner, every=4, heldout_fn=loss), steps=40)[1]).cuts > 0


def test_a_blow_up_reverts_during_the_warmup():
    inner = optax.sgd(optax.linear_schedule(0.0, 1000.0, 1000))
    params, state = train(nmlr.nonmonotone(inner, every=4, heldout_fn=loss))
    assert nmlr.info(state).reverts > 0 and loss(nmlr.best_params(state)) < 0.01
    chex.assert_tree_all_finite(params)
