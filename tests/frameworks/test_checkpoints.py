"""A saved state resumes bit for bit, in this release and in later ones."""

import json
import pickle
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import nmlr
from tests.support import RULES, at_full_rate, each_rule, letters, loss, start, stepper

FIXTURES = Path(__file__).parent / "saved_states"


def through_flax(tree, template, path):
    return serialization.from_bytes(template, serialization.to_bytes(tree))


def through_orbax(tree, template, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, template)


def bits(tree):
    return [jax.device_get(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


both_formats = pytest.mark.parametrize("save_and_load", [through_flax, through_orbax])


@each_rule
def test_a_run_resumes_from_any_step(rule, tmp_path):
    tx = at_full_rate(rule, optax.sgd(200.0, momentum=0.5), every=4, heldout_fn=loss)
    step, fresh = jax.jit(stepper(tx)), (start(), tx.init(start()))
    straight, resumed, in_mid_revert = fresh, fresh, 0
    for index in range(30):
        straight, resumed = step(*straight), through_flax(step(*resumed), fresh, None)
        in_mid_revert += int(nmlr.info(resumed).reverting)
        if nmlr.info(resumed).reverting and in_mid_revert <= 2:
            resumed = through_orbax(resumed, fresh, tmp_path / str(index))
        assert bits(straight) == bits(resumed)
    assert in_mid_revert >= 2


@both_formats
def test_save_and_restore_after_every_value(save_and_load, tmp_path):
    tx, infos = nmlr.nonmonotone(optax.adam(0.1), history=2), []
    params, state = start(), tx.init(start())
    for value in (3, 2, 1.5, 1.6, 1.595, 1.7, 1.4):
        params, state = tx.check(params, state, value)
        state = save_and_load(state, tx.init(start()), tmp_path / str(value))
        infos.append(nmlr.info(state))
    assert letters(infos) == "KKKCRK"


@both_formats
def test_another_history_is_refused(save_and_load, tmp_path):
    saved, tx = (nmlr.nonmonotone(optax.sgd(0.1), history=history) for history in (3, 5))
    # Orbax compares the shapes itself.
    with pytest.raises(ValueError, match=r"same `history`|shape: \(5,\).*\(3,\)"):
        state = save_and_load(saved.init(start()), tx.init(start()), tmp_path / "state")
        tx.update(start(), state, start())


def stored_optimizer(name):
    """Uses every optional part of the state."""
    inner = optax.adam(optax.linear_schedule(0.5, 1.0, 2))
    return RULES[name](
        inner, every=4, heldout_fn=lambda params, _: loss(params), model_state=jnp.ones(2)
    )


@pytest.mark.parametrize("name", ["nonmonotone", "newbob", "plateau", "auto"])
def test_released_states_open_whole(name):
    """Never regenerate these files: a state that no longer opens needs a migration."""
    tx, stored = stored_optimizer(name), (FIXTURES / f"{name}-1.msgpack").read_bytes()
    fresh = {"params": start(), "state": tx.init(start())}
    loaded = serialization.from_bytes(fresh, stored)
    chex.assert_trees_all_equal_shapes_and_dtypes(loaded, fresh)
    chex.assert_trees_all_equal(
        serialization.to_state_dict(loaded), serialization.msgpack_restore(stored)
    )

    chex.assert_trees_all_equal(pickle.loads((FIXTURES / f"{name}-1.pickle").read_bytes()), loaded)

    expected = json.loads((FIXTURES / f"{name}-1.json").read_text())
    info = nmlr.info(loaded).as_dict()
    assert {key: info[key] for key in expected} == pytest.approx(expected)
    assert float(loss(nmlr.best_params(loaded))) == pytest.approx(expected["best_value"], rel=1e-4)
    _, state = stepper(tx, model_state=jnp.ones(2))(loaded["params"], loaded["state"])
    assert nmlr.info(state).step == expected["step"] + 1
