"""Models that hold huge or infinite values by design, such as masks and running extremes."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import nmlr
from tests.support import at_full_rate, loss, main_rules, scan, start, train, unstable

LOWEST = float(jnp.finfo("float32").min)


@main_rules
def test_a_mask_among_the_weights_changes_nothing(rule):
    @jax.jit
    def run(mask):
        def masked_loss(params):
            return loss({"w": params["w"], "b": params["b"][:2]})

        def step(params, state):
            updates, state = tx.update(jax.grad(masked_loss)(params), state, params)
            return optax.apply_updates(params, updates), state

        tx = unstable(rule, heldout_fn=masked_loss)
        params = {**start(), "b": jnp.append(start()["b"], mask)}
        state = scan(step, params, tx.init(params))[1]
        return nmlr.best_params(state), nmlr.info(state)

    _, unmasked = run(0.0)
    assert unmasked.reverts > 0 and not unmasked.revert_failed
    for mask in (-100.0, -1e4, -1e9, LOWEST, -jnp.inf, jnp.inf):
        best, info = run(mask)
        assert best["b"][2] == mask
        chex.assert_trees_all_equal(info, unmasked)


@main_rules
def test_model_state_may_be_infinite_from_the_start_but_not_become_so(rule):
    first = {"mask": jnp.array([0, -jnp.inf]), "least": jnp.float32(jnp.inf)}
    options = {"every": 4, "model_state": first, "heldout_fn": lambda params, _: loss(params)}
    tx = at_full_rate(rule, optax.sgd(0.01), **options)
    run = jax.jit(lambda later: train(tx, model_state=later)[1])

    later = {**first, "least": jnp.float32(3)}
    state = run(later)
    assert nmlr.info(state).best_value < 0.1 * loss(start())
    chex.assert_trees_all_equal(nmlr.best_model_state(state), later)

    for spoilt in ([jnp.inf, -jnp.inf], [0, jnp.nan]):
        state = run({**later, "mask": jnp.array(spoilt)})
        assert nmlr.info(state).best_value == pytest.approx(float(loss(start())))
        chex.assert_trees_all_equal(nmlr.best_model_state(state), first)
