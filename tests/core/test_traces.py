"""Scripted held-out values, and the decisions that they must bring."""

import functools
from math import inf, nan

import jax.numpy as jnp
import optax
import pytest

import nmlr
from tests.support import Feeder, both_paths, letters

CASES = {
    "flat negative loss": (2, [-1, -1, -1, -1], "KCC", -1),
    "negative loss, worse": (2, [-1, -0.995], "R", -1),
    "nan": (3, [2, 1, nan, 0.9], "KRK", 0.9),
    "inf": (3, [2, 1, inf, 0.9], "KRK", 0.9),
    "-inf": (3, [2, 1, -inf, 0.9], "KRK", 0.9),
    "recovery after a spike": (5, [3, 2, 1, 1.9, 1.7, 1.5, 1.3, 1.1, 0.9], "K" * 8, 0.9),
    "window of two": (2, [3, 1, 1, 2], "KKR", 1),
    "window of three": (3, [3, 1, 1, 2], "KKK", 1),
    "a revert does not undo the cut": (3, [2, 1, 3, 3], "KRR", 1),
    "slow start": (5, [2.3, 2.29, 2.28, 2.27, 2.26, 2.0], "KKKKK", 2.0),
    "record during a cut": (1, [1, 0.995, 2], "CR", 0.995),
    "keep, cut, revert, keep": (2, [3, 2, 1.5, 1.6, 1.595, 1.7, 1.4], "KKKCRK", 1.4),
    "nan baseline": (2, [nan, 5, 4, 6], "KKR", 4),
    "nan until the rate is lower": (2, [nan, nan, 5, 4], "RKK", 4),
    "losses near the largest float": (2, [3e38, 2e38, nan], "KR", 2e38),
}


@functools.cache
def feeder(path, history):
    return Feeder(nmlr.nonmonotone, path, history=history)


@both_paths
@pytest.mark.parametrize(("history", "values", "decisions", "best"), CASES.values(), ids=CASES)
def test_nonmonotone(path, history, values, decisions, best):
    infos = feeder(path, history)(values)
    assert letters(infos) == decisions
    assert infos[-1].best_value == pytest.approx(best)
    assert (infos[-1].cuts, infos[-1].reverts) == (decisions.count("C"), decisions.count("R"))
    assert infos[-1].scale == 0.5 ** (len(decisions) - decisions.count("K"))


TABLE = {
    "quicknet": (nmlr.newbob, {"variant": "quicknet"}, [1, 1, 0.5, 0.25], [4]),
    "kaldi": (nmlr.newbob, {}, [1, 1, 0.5, 0.25], [4]),
    "speechbrain": (nmlr.newbob, {"variant": "speechbrain"}, [1, 1, 1, 1, 0.5, 0.5, 0.25], []),
    "returnn": (nmlr.newbob, {"variant": "returnn"}, [1, 1, 0.5, 0.5, 0.25, 0.25, 0.125], []),
    "plateau": (nmlr.plateau, {"factor": 0.5, "patience": 1}, [1, 1, 1, 1, 0.5, 0.5, 0.5], []),
    "J=1": (nmlr.nonmonotone, {"history": 1}, [1, 1, 0.5, 0.5, 0.25, 0.25, 0.125], [4]),
    "J=5": (nmlr.nonmonotone, {}, [1] * 7, []),
}


@both_paths
@pytest.mark.parametrize("name", TABLE)
def test_rules_side_by_side(path, name):
    factory, options, scales, reverts = TABLE[name]
    infos = Feeder(factory, path, **options)([90, 50, 45, 44.7, 43, 43.5, 42, 41.99])
    assert [info.scale for info in infos[1 : len(scales) + 1]] == scales
    assert [i for i, letter in enumerate(letters(infos)) if letter == "R"] == reverts
    assert [info.done for info in infos[4:6]] == [False, name in ("quicknet", "kaldi")]


@both_paths
def test_accuracy(path):
    infos = Feeder(nmlr.nonmonotone, path, history=2, mode="max")(
        [0.5, 0.6, 0.7, 0.702, 0.703, 0.6]
    )
    assert letters(infos) == "KKKCR"
    assert (infos[-1].best_value, infos[-1].reference) == pytest.approx((0.703, 0.702))


@both_paths
def test_loss_keeps_its_precision_beside_bfloat16_params(path):
    assert letters(Feeder(nmlr.nonmonotone, path, jnp.bfloat16, history=1)([100, 100.2])) == "R"


@both_paths
def test_floor(path):
    infos = Feeder(nmlr.nonmonotone, path, history=2, min_scale=0.1)([1] * 7)[1:]
    assert [info.scale for info in infos] == pytest.approx([1, 0.5, 0.25, 0.125, 0.1, 0.1])
    assert [info.done for info in infos] == [False] * 4 + [True] * 2


def test_factor_margin_and_revert_are_options():
    feed = Feeder(nmlr.nonmonotone, "check", history=1, factor=0.25, margin=0.1, revert=False)
    infos = feed([1, 0.95, 0.5, 2, nan])
    assert letters(infos) == "CKCR"
    assert infos[-1].scale == 0.25**3


def test_a_revert_returns_to_a_record_set_during_a_cut():
    tx = nmlr.nonmonotone(optax.sgd(1.0), history=1)
    state = tx.init(jnp.float32(0))
    for value in (1, 0.995, 2):
        params, state = tx.check(jnp.float32(value), state, value)
    assert params == jnp.float32(0.995)


def test_a_non_finite_value_reverts_whatever_the_rule_says():
    never = nmlr.Rule(
        lambda _: (), lambda state, value, best, scale: (state, nmlr.KEEP, scale, False)
    )
    infos = Feeder(functools.partial(nmlr.control, rule=never), "check")([1, 5, nan])
    assert (letters(infos), infos[-1].scale) == ("KR", 0.5)


def test_cadence():
    tx = nmlr.nonmonotone(optax.sgd(1.0), every=3, heldout_fn=lambda w: w)
    params, state, judged = jnp.float32(0), tx.init(jnp.float32(0)), {}
    for _ in range(9):
        updates, state = tx.update(jnp.float32(1), state, params)
        params += updates
        judged[int(nmlr.info(state).check_step)] = float(nmlr.info(state).value)
    assert judged == {1: 0, 3: -2, 6: -5, 9: -8}
