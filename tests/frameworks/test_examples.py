"""The examples, on the real frameworks. Each starts from a rate that is far too high."""

import functools
import importlib

import chex
import jax
import pytest
from flax import nnx

import nmlr
from examples import flax_linen, flax_nnx

TARGETS = {"flax_linen": 0.5, "flax_nnx": 0.5, "equinox_mlp": 0.5, "numpyro_svi": -150}


def assert_trained(example, state):
    info = nmlr.info(state)
    assert info.reverts > 0 and not info.revert_failed
    assert info.best_value < TARGETS[example.__name__.removeprefix("examples.")]
    assert float(example.best_loss(state)) == pytest.approx(float(info.best_value), rel=1e-4)


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("way", ["checks_in_the_step", "checks_in_your_loop"])
def test_example(name, way):
    example = importlib.import_module(f"examples.{name}")
    assert_trained(example, getattr(example, way)())


@pytest.mark.parametrize("name", TARGETS)
def test_example_with_auto(name, monkeypatch):
    def auto(inner, every, **options):
        return nmlr.auto(inner, total_steps=30 * every, **options)

    monkeypatch.setattr(nmlr, "nonmonotone", auto)
    example = importlib.import_module(f"examples.{name}")
    assert_trained(example, example.checks_in_the_step())


RULES = [
    functools.partial(nmlr.nonmonotone, every=10),
    functools.partial(nmlr.auto, total_steps=300),
]
POISON = (flax_linen.train[0] * float("nan"), flax_linen.train[1])


def until_reverted(step, state):
    """Trains, poisons the statistics with one batch, and goes on until the revert has ended."""
    for _ in range(60):
        state = step(state, flax_linen.train)
    reverts = nmlr.info(state).reverts
    state = step(state, POISON)
    for _ in range(20):
        state = step(state, flax_linen.train)
        if nmlr.info(state).reverts > reverts:
            return step(state, flax_linen.train)
    raise AssertionError("no revert")


@pytest.mark.parametrize("rule", RULES)
def test_linen_model_is_whole_after_a_revert(rule):
    state = flax_linen.create(rule, heldout_fn=flax_linen.loss)
    state = until_reverted(
        functools.partial(flax_linen.train_step, heldout=flax_linen.heldout), state
    )
    model = state.params, nmlr.model_state(state)
    chex.assert_trees_all_equal(model, (nmlr.best_params(state), nmlr.best_model_state(state)))
    best = float(nmlr.info(state).best_value)
    assert float(flax_linen.loss(*model, flax_linen.heldout)) == pytest.approx(best, rel=1e-4)


@pytest.mark.parametrize("rule", RULES)
def test_nnx_model_is_whole_after_a_revert_and_dropout_goes_on(rule):
    def step(state, batch):
        flax_nnx.train_step(*state, batch, flax_nnx.heldout)
        return state

    model, optimizer = until_reverted(step, flax_nnx.create(rule))
    best = nmlr.best_params(optimizer), nmlr.best_model_state(optimizer)
    chex.assert_trees_all_equal(
        *map(jax.tree.leaves, (nnx.state(model, nnx.Param, nnx.BatchStat), best))
    )
    assert jax.tree.leaves(nnx.state(model, nnx.RngCount)) == [optimizer.step[...]]
    model.eval()
    value = float(nmlr.info(optimizer).best_value)
    assert float(flax_nnx.loss(model, flax_nnx.heldout)) == pytest.approx(value, rel=1e-4)


def test_nnx_takes_the_best_params_and_keeps_its_variable_types():
    model, optimizer = flax_nnx.create(RULES[1])
    before = jax.tree.structure(nnx.state(model))
    params, optimizer = optimizer.tx.check(nnx.state(model, nnx.Param), optimizer, 1.0)
    nnx.update(model, nmlr.best_params(optimizer), nmlr.best_model_state(optimizer))
    assert jax.tree.structure(nnx.state(model)) == before
    chex.assert_trees_all_equal(nnx.state(model, nnx.Param), params)
