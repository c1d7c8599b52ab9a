"""A rise that no lower rate would prevent must not make `auto` revert for ever."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmlr
from tests.core.verdicts import decide, opened, verdict
from tests.support import scan

START, GOAL = jnp.array([1.0, -1.0]), jnp.array([1.5, -0.5])


# Held-out values, from the share of the way that is done.
SCORES = {
    "worse at first": lambda way: (1 - way) ** 2 + jnp.clip(4 * way, 0, 0.3),
    "falls to zero": lambda way: -jnp.where(way < 0.01, 0.2, jnp.maximum(0, 2 * way - 1)),
    "starts at zero": lambda way: jnp.where(way < 0.1, 0.1, -way) * (way > 0),
    "lucky": lambda way: -jnp.where(abs(way - 1e-3) < 1e-3, 13, 10 + 80 * way**3),
}
# Factors on the loss, from the share by which the statistics have settled.
SETTLING = {
    "upward": lambda share: 1 + share,
    "via a low": lambda share: 3 + 10 * (share - 0.8) ** 2,
}


@functools.partial(jax.jit, static_argnames=("total_steps", "momentum"))
def way_done(kind, rate, total_steps, momentum=None):
    """With one of `SCORES`, or of `SETTLING` if there are statistics with a `momentum`."""

    def way(w):
        return 1 - jnp.linalg.norm(w - GOAL) / jnp.linalg.norm(START - GOAL)

    def heldout(w, share=None):
        if share is None:
            return jnp.stack([score(way(w)) for score in SCORES.values()])[kind]
        return jnp.stack([factor(share) for factor in SETTLING.values()])[kind] * (1 - way(w)) ** 2

    def step(w, state):
        share = momentum and 1 - momentum * (1 - nmlr.model_state(state))
        updates, state = tx.update(w - GOAL, state, w, model_state=share)
        return w + updates, state

    options = {"model_state": momentum and jnp.float32(0), "heldout_fn": heldout}
    tx = nmlr.auto(optax.sgd(rate), total_steps=total_steps, **options)
    return way(nmlr.best_params(scan(step, START, tx.init(START), 1000)[1]))


@pytest.mark.parametrize("total_steps", [1000, None])
@pytest.mark.parametrize("kind", range(len(SCORES)), ids=list(SCORES))
@given(st.floats(-4, 0))
def test_the_run_gets_past_a_setback(kind, total_steps, exponent):
    assert way_done(kind, 10.0**exponent, total_steps) > 0.99


@pytest.mark.parametrize(("total_steps", "momentum"), [(None, 0.9), (1000, 0.99)])
@pytest.mark.parametrize("kind", range(len(SETTLING)), ids=list(SETTLING))
@given(st.floats(-4, 0))
def test_the_run_gets_past_statistics_that_settle(kind, total_steps, momentum, exponent):
    assert way_done(kind, 10.0**exponent, total_steps, momentum) > 0.99


@pytest.mark.parametrize(
    ("best", "least", "total_steps", "factor"),
    [(9, 12.0, 10**5, 2), (9, 9.0, 10**5, 0.75), (5, 12.0, 10**5, 0.75), (9, 12.0, None, 0.75)],
    ids=["on a hump", "no rise", "has learnt", "no budget, and out of patience"],
)
def test_a_matrix_may_stray_by_its_own_size_only_on_a_hump(best, least, total_steps, factor):
    state = opened(10, searching=False, previous_heldout=least)
    value, best = jnp.float32([best - 0.01, best])
    assert decide(state, value, best, 0.01, 20_000, total_steps, by_matrix=0.2)[2] == factor


def decisions(searching, spread, baseline, *values, step=20_000, **found):
    """`spread` is one for all values, or one for each."""
    best = jnp.float32(baseline)
    state, seen = opened(best, searching=searching), ""
    values = jnp.array(values, jnp.float32)
    for value, strayed in zip(values, jnp.full_like(values, jnp.array(spread)), strict=True):
        state, decision, _ = decide(state, value, best, strayed, step, 100_000, **found)
        best = best if decision == nmlr.REVERT else min(best, value)
        seen += "KCR"[decision]
    return seen


@pytest.mark.parametrize(
    ("spread", "values", "expected"),
    [
        (0.001, (2.8, 2.2, 2.3), "KK"),
        (0.02, (2.8, 2.2, 2.3), "KR"),
        (0.02, (2.3, 2.29, 3, 3, 2), "KKKK"),
        (0.05, (2.3, 2.29, 3), "KR"),
        (0.02, (2.3, 2.2, 3, 2.3, 2.3), "KKKR"),
        (0.001, (2.3, 2.2, 12), "KR"),
        (0.001, (0, jnp.finfo("float32").max), "R"),
    ],
    ids=["still", "dies", "uphill", "not calm", "dies on the way", "blows up", "NaN from zero"],
)
def test_what_the_search_excuses(spread, values, expected):
    assert decisions(True, spread, *values) == expected


@pytest.mark.parametrize(
    ("spread", "later", "expected"),
    [
        (0.02, (12, 12, 11, 9), "RKKK"),
        (0.05, (12, 12, 11, 9), "RRRK"),
        (0.02, (40, 40, 40, 9), "RKRK"),
        (0.02, (60, 60, 60, 9), "RRRK"),
    ],
    ids=["lucky best", "not calm", "dead", "blows up"],
)
def test_what_tracking_excuses_after_a_miss(spread, later, expected):
    assert decisions(False, spread, 40, 10, 10, 10, *later) == "KKK" + expected


@pytest.mark.parametrize(
    ("values", "spreads", "expected"),
    [
        ((3, 3.1, 3.5, 5, 4, 2), (0.02, 0.06, 0.07, 0.06, 0.06), "KKKKK"),
        ((3, 2.9, 2.95, 2.92, 2.94, 3.2), (0.02, 0.02, 0.02, 0.02, 0.06), "KRKKK"),
        ((3, 2.99, 3.025, 3.06), (0.02, 0.02, 0.06), "KKR"),
        ((3, 3.1, 16), (0.02, 0.06), "KR"),
        ((3, 2.9, 2.95, 2.95, 2.95, 2.95, 2.95), (0.02,) * 6, "KRKCRK"),
        ((3, 2.9, 3.5, 3.5), (0.02, 0.06, 0.06), "KRR"),
        ((3, 2, 2.1, 2.1, 2.3), (0.02, 0.02, 0.02, 0.06), "KRRR"),
    ],
    ids=[
        "steep",
        "creeps after a dip",
        "low beside the gain",
        "blows up",
        "dead",
        "never calm",
        "has learnt",
    ],
)
def test_a_climb_that_began_calmly_goes_on_at_any_spread(values, spreads, expected):
    assert decisions(True, spreads, *values) == expected


@pytest.mark.parametrize(
    ("circumstances", "expected"),
    [({"step": 50_000}, "K"), ({"step": 50_001}, "R"), ({"pretrained": True}, "R")],
)
def test_only_fresh_weights_climb_and_for_half_the_budget(circumstances, expected):
    assert decisions(False, (0.02, 0.02, 0.06), 3, 3.1, 3.1, 3.5, **circumstances)[-1] == expected


@functools.partial(jax.jit, static_argnames="total_steps")
def least_loss_on_unseen_differences(rate, total_steps):
    """Modular subtraction, which a network memorises before it finds the rule."""
    first, second = jnp.divmod(jax.random.permutation(jax.random.key(0), 17 * 17), 17)
    x, y = jax.nn.one_hot(jnp.stack([first, 17 + second]), 34).sum(0), (first - second) % 17

    def loss(w, part):
        logits = (x[part] @ w[:34]) ** 2 @ w[34:].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, y[part]).mean()

    def step(w, state):
        updates, state = tx.update(jax.grad(loss)(w, slice(200)), state, w)
        return w + updates, state

    inner = optax.adamw(rate, b2=0.98, weight_decay=1.0)
    tx = nmlr.auto(inner, total_steps=total_steps, heldout_fn=lambda w: loss(w, slice(200, None)))
    w = jax.random.normal(jax.random.key(1), (51, 48)) / 6
    return nmlr.info(scan(step, w, tx.init(w), 1000)[1]).best_value


@pytest.mark.parametrize("total_steps", [1000, None])
@pytest.mark.parametrize("rate", [1e-4, 1e-2, 1.0])
def test_a_network_that_memorises_first_comes_to_generalise(rate, total_steps):
    assert least_loss_on_unseen_differences(rate, total_steps) < 0.5


@pytest.mark.parametrize(
    ("values", "step", "factor"),
    [
        ((10, 9.9, 10.89), 6000, 0.01),
        ((-10, -10.1, -9.09), 6000, 0.01),
        ((10, 10, 40), 6000, 1 / 3000),
        ((10, 9.9, 60), 6000, 0.5),
        ((10, 9.9, 10.89), 5999, 0.5),
        ((10, 9.9, 10.89), 9000, 0.5),
        ((10, 8, 10.89), 6000, 0.5),
        ((10, 9.9, 9.95), 6000, 1),
    ],
    ids=[
        "late",
        "negative",
        "far above",
        "blows up",
        "early",
        "at the end",
        "has learnt",
        "level",
    ],
)
def test_with_little_gained_a_late_rise_cuts_the_rate_by_its_size(values, step, factor):
    assert verdict(values, 0.01, step, 9000, False)[1] == pytest.approx(factor, 1e-3)


@pytest.mark.parametrize(("has_statistics", "decision"), [(False, nmlr.REVERT), (True, nmlr.KEEP)])
def test_late_excuses_hold_only_for_statistics(has_statistics, decision):
    state = opened(10, searching=False, misses_in_a_row=1)
    value, best = jnp.float32([12, 10])
    assert decide(state, value, best, 0.01, 6000, 9000, has_statistics)[1] == decision


@jax.jit
def share_of_the_excess_left(rate):
    """The start is 2% above the least loss, and any usual spread is far above the start."""
    optimum = jax.random.normal(jax.random.key(0), (200,))

    def excess(w):
        return jnp.mean((w - optimum) ** 2)

    def step(w, state):
        noise = 0.01 * jax.random.normal(jax.random.key(state.num_updates), w.shape)
        updates, state = tx.update(w - optimum + noise, state, w)
        return w + updates, state

    tx = nmlr.auto(optax.adam(rate), total_steps=1500, heldout_fn=lambda w: 2e-4 + excess(w))
    w = optimum + 0.002
    return excess(nmlr.best_params(scan(step, w, tx.init(w), 1500)[1])) / excess(w)


@given(st.floats(-6, -2))
def test_a_model_near_its_optimum_gains_most_of_what_is_left(exponent):
    assert share_of_the_excess_left(10.0**exponent) < 0.3
