"""The library against independent implementations."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmlr
from tests.core import references
from tests.support import Feeder, both_paths, letters

RULES = [
    *((nmlr.nonmonotone, references.Nonmonotone, {"history": j}) for j in (1, 3, 5)),
    *(
        (nmlr.newbob, references.NewBob, {"variant": variant})
        for variant in ("kaldi", "quicknet", "speechbrain", "returnn")
    ),
    (
        nmlr.plateau,
        references.Plateau,
        {"factor": 0.25, "patience": 2, "cooldown": 1, "revert": True},
    ),
    (
        nmlr.plateau,
        references.Plateau,
        {"factor": 0.5, "patience": 1, "cooldown": 0, "revert": False},
    ),
]
seeds = st.integers(0, 2**32 - 1)


@functools.cache
def feeder(index, path, mode):
    factory, _, options = RULES[index]
    return Feeder(factory, path, mode=mode, **options)


def random_trace(seed, faults=True):
    """A falling walk with ties, gains on both sides of each threshold, and non-finite values."""
    rng = np.random.default_rng(seed)
    moves = rng.normal(-0.6, 1, 30) * rng.choice([0, 0.05, 1, 3], 30, p=[0.1, 0.2, 0.4, 0.3])
    values = ((rng.choice([90, -50]) if faults else 200) + np.cumsum(moves)).astype(np.float32)
    if faults:
        values[rng.integers(1, 30, 2)] = rng.choice([math.nan, math.inf, -math.inf], 2)
    return values.tolist()


@pytest.mark.parametrize(("path", "mode"), [("check", "min"), ("update", "min"), ("check", "max")])
@pytest.mark.parametrize("index", range(len(RULES)))
@given(seed=seeds)
def test_rule_agrees_with_plain_python(index, path, mode, seed):
    values, sign = random_trace(seed), 1 if mode == "min" else -1
    _, reference, options = RULES[index]
    infos = feeder(index, path, mode)([sign * value for value in values])
    decisions, scales, bests, dones = zip(
        *references.run(reference(values[0], **options), values), strict=True
    )
    assert letters(infos) == "".join(decisions)
    assert [info.scale for info in infos[1:]] == pytest.approx(scales, rel=1e-6)
    assert tuple(sign * info.best_value for info in infos[1:]) == bests
    assert tuple(info.done for info in infos[1:]) == dones


@pytest.mark.parametrize(
    "options", [{"patience": 1}, {"patience": 2, "cooldown": 2, "rtol": 0.003, "atol": 0.1}]
)
def test_plateau_agrees_with_optax(options):
    options = {"factor": 0.5, "min_scale": 1e-6, **options}
    ours, theirs = (
        Feeder(nmlr.plateau, "check", **options),
        optax.contrib.reduce_on_plateau(**options),
    )
    update = jax.jit(theirs.update)
    for seed in range(20):
        values, state = random_trace(seed, faults=False), theirs.init(jnp.zeros(1))
        for value, info in zip(values, ours(values), strict=True):
            _, state = update({}, state, value=value)
            assert info.scale == state.scale


@both_paths
@pytest.mark.parametrize("epsilon", [None, 0.3])
@pytest.mark.parametrize("wrapped", [True, False], ids=["wrapped", "last link"])
def test_whole_run_agrees_with_numpy(path, epsilon, wrapped):
    rng = np.random.default_rng(0)
    steps, every, eta = 150, 5, 1.5
    x = rng.normal(size=(steps + 1, 8, 4))
    y = x @ np.arange(4.0) + rng.normal(size=(steps + 1, 8))

    def gradient(w, k):
        return 2 * x[k].T @ (x[k] @ w - y[k]) / 8

    def heldout(w):
        return ((x[0] @ w - y[0]) ** 2).mean()

    idle = 2 if path == "update" else 0
    expected = references.algorithm_1(
        np.zeros(4), gradient, heldout, eta, steps, every, 3, epsilon, idle
    )
    assert set(expected[2]) == set("KCR")

    with jax.enable_x64(True):
        options = {"every": every, "heldout_fn": heldout} if path == "update" else {}
        inner = optax.sgd(eta) if wrapped else None
        controller = nmlr.nonmonotone(inner, history=3, armijo=epsilon, min_scale=0, **options)
        tx = controller if wrapped else optax.chain(optax.sgd(eta), controller)
        update, w, infos = jax.jit(tx.update), jnp.zeros(4), [None]
        state = tx.init(w)
        for k in range(1, steps + 1):
            descent = eta * np.sum(gradient(w, k) ** 2)
            if path == "check" and (k == 1 or k % every == 0):
                w, state = controller.check(w, state, heldout(w), descent=descent)
            updates, state = update(gradient(w, k), state, w, descent=None if wrapped else descent)
            w = optax.apply_updates(w, updates)
            if k % every == 0:
                infos.append(nmlr.info(state))
        assert letters(infos) == expected[2]
        np.testing.assert_allclose(w, expected[0], rtol=1e-9)
        np.testing.assert_allclose(nmlr.best_params(state), expected[1], rtol=1e-9)
