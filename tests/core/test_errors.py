"""Bad input names the argument, what is allowed and what came."""

import jax
import jax.numpy as jnp
import optax
import pytest

import nmlr
from tests.support import data, each_rule, loss, start, train

SGD = optax.sgd(0.1)
BAD_OPTIONS = [
    *((nmlr.nonmonotone, "every", value) for value in (0, -1, 2.5, True, "10", 2**31)),
    *((nmlr.nonmonotone, "history", value) for value in (0, 1.5, 10**9)),
    *((nmlr.nonmonotone, "factor", value) for value in (0, 1, float("nan"), "half")),
    (nmlr.nonmonotone, "margin", -0.1),
    (nmlr.nonmonotone, "armijo", -1),
    (nmlr.nonmonotone, "revert", "no"),
    (nmlr.nonmonotone, "mode", "maximum"),
    (nmlr.nonmonotone, "min_scale", 2),
    (nmlr.nonmonotone, "warmup", -1),
    (nmlr.nonmonotone, "snapshot", "none"),
    (nmlr.nonmonotone, "offload", "host"),
    (nmlr.nonmonotone, "heldout_fn", 0.5),
    (nmlr.newbob, "variant", "htk"),
    (nmlr.newbob, "threshold", -1),
    (nmlr.plateau, "patience", -1),
    (nmlr.plateau, "cooldown", 0.5),
    (nmlr.plateau, "rtol", 1),
    (nmlr.plateau, "atol", -1),
    *((nmlr.auto, "total_steps", value) for value in (0, 1e4)),
    (nmlr.auto, "pretrained", "yes"),
    (nmlr.auto, "every", 10),
]


@pytest.mark.parametrize(("factory", "name", "value"), BAD_OPTIONS)
def test_bad_option(factory, name, value):
    with pytest.raises(ValueError, match=f"`{name}` must") as error:
        factory(SGD, **{name: value})
    assert f"got {value!r}" in str(error.value)


def test_unknown_option_and_wrong_parts():
    with pytest.raises(TypeError, match=r"patience.*every"):
        nmlr.nonmonotone(SGD, patience=3)
    with pytest.raises(TypeError, match=r"`inner` must .* got 0.001"):
        nmlr.nonmonotone(1e-3)
    with pytest.raises(TypeError, match="`rule` must"):
        nmlr.control(SGD, abs)


@each_rule
def test_bad_calls(rule):
    tx = rule(SGD, every=5)
    params, state = start(), tx.init(start())
    with pytest.raises(ValueError, match=r"`params` must .* got None"):
        tx.update(params, state, heldout_fn=loss)
    with pytest.raises(ValueError, match=r"`heldout_fn` must .* got None"):
        tx.update(params, state, params)
    with pytest.raises(ValueError, match=r"`heldout_fn` must be a scalar, got shape \(2,\)"):
        train(tx, heldout_fn=lambda params: params["b"])
    with pytest.raises(ValueError, match="`heldout_fn` must be a scalar, got a tuple"):
        tx.update(params, state, params, heldout_fn=lambda params: (1.0, {}))
    with pytest.raises(ValueError, match=r"`value` must be a scalar, got shape \(1,\)"):
        tx.check(params, state, jnp.ones(1))
    with pytest.raises(ValueError, match="`params` must have the shapes"):
        tx.check(params["w"], state, 1.0)


def test_a_heldout_function_that_would_never_run():
    with pytest.raises(ValueError, match="`every` must"):
        nmlr.nonmonotone(SGD, heldout_fn=loss)
    with pytest.raises(ValueError, match="`every` must"):
        train(nmlr.nonmonotone(SGD), heldout_data=data())


def test_offload_under_vmap():
    def run(rate):
        return train(nmlr.nonmonotone(optax.sgd(rate), every=4, heldout_fn=loss, offload=True))

    with pytest.raises(ValueError, match="`offload` must be False under vmap"):
        jax.vmap(run)(jnp.ones(2))


def test_armijo_without_a_gradient():
    tx = nmlr.nonmonotone(SGD, armijo=0.1)
    with pytest.raises(ValueError, match="`descent` must"):
        tx.check(start(), tx.init(start()), 1.0)


def test_state_must_hold_one_controller():
    state = nmlr.nonmonotone(SGD).init(start())
    for wrong in (SGD.init(start()), (state, state)):
        with pytest.raises(ValueError, match="exactly one nmlr state"):
            nmlr.info(wrong)


def test_model_state_is_all_or_nothing():
    options = {"every": 5, "heldout_fn": loss}
    with pytest.raises(ValueError, match=r"`model_state` must .* got None"):
        train(nmlr.nonmonotone(SGD, model_state=jnp.ones(2), **options))
    with pytest.raises(ValueError, match="construction had None"):
        train(nmlr.nonmonotone(SGD, **options), model_state=jnp.ones(2))
    with pytest.raises(ValueError, match="`model_state` must"):
        nmlr.model_state(nmlr.nonmonotone(SGD).init(start()))


def test_inside_masked_or_partition():
    inner = nmlr.nonmonotone(SGD)
    masked = optax.masked(inner, {"w": True, "b": False})
    for tx in (masked, optax.partition({"a": inner, "b": SGD}, {"w": "a", "b": "b"})):
        with pytest.raises(ValueError, match="Put nmlr outside"):
            tx.init(start())


@pytest.mark.parametrize("wrapper", [optax.MultiSteps, optax.apply_if_finite])
def test_inside_a_wrapper_that_outlives_reverts(wrapper):
    tx = nmlr.nonmonotone(SGD)
    state = wrapper(tx, 2).init(start())
    with pytest.raises(ValueError, match="nmlr must be outside"):
        tx.check(start(), state, 1.0)
    assert "misplaced" in str(nmlr.info(state))
    assert jax.tree.structure(nmlr.best_params(state)) == jax.tree.structure(start())
