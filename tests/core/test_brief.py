"""`auto` in a budget of under 200 steps."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmlr
from nmlr.rules.auto_design import Design
from nmlr.rules.auto_pacing import Pace, pacing
from tests.core.verdicts import opened, verdict
from tests.support import loss, start, thorough, train


@functools.partial(jax.jit, static_argnums=0)
def share_left(optimizer, rate):
    tx = nmlr.auto(optimizer(rate), total_steps=25, heldout_fn=loss)
    return nmlr.info(train(tx, steps=25)[1]).best_value / loss(start())


@given(st.floats(-4, 1))
@pytest.mark.parametrize("optimizer", [optax.sgd, thorough(optax.adam)])
def test_any_starting_rate_learns_in_25_steps(optimizer, exponent):
    assert share_left(optimizer, 10.0**exponent) < 0.25  # Without the jump, up to all of it.


def factor(value, headroom, step=3, total_steps=10):
    """On the scale, in the search. `headroom` allows for the correction for short horizons."""
    spread = Design.search_spread / headroom / jnp.hypot(1, Design.straight_steps / 2)
    return verdict((1.0, 1.0, value), spread, step, total_steps, True)[1]


@pytest.mark.parametrize(
    ("value", "headroom", "total_steps", "expected"),
    [
        (1 - 1e-4, 300, 10, 300),
        (1 - 1e-3, 1e4, 10, 250),
        (1 + 1e-3, 1e4, 10, 250),
        (1.0, 1e9, 10, 1e6),
        (1 - 1e-4, 300, 100, 150),
        (1 - 1e-4, 300, 200, 16),
    ],
    ids=["by the spread", "by the gain", "by a rise", "at most", "with time left", "not brief"],
)
def test_the_first_trial_sets_the_jump(value, headroom, total_steps, expected):
    assert factor(value, headroom, total_steps=total_steps) == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize(("step", "headroom"), [(3, jnp.inf), (6, 1e4)], ids=["at rest", "later"])
def test_a_trial_that_may_only_have_accumulated_gradients_makes_no_jump(step, headroom):
    assert factor(1.0, headroom, step, 100) == 16


@pytest.mark.parametrize(
    ("value", "headroom", "expected"),
    [(1.03, 1.5, 1 / 8), (0.9, 0.9, 0.45)],
    ids=["rise", "strays"],
)
def test_a_first_trial_that_goes_too_far_backs_off_as_usual(value, headroom, expected):
    assert factor(value, headroom) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("total_steps", "checks"),
    [(10, [3, 6, 10]), (120, [*range(6, 61, 6), *range(72, 121, 12)])],
)
def test_tracking_checks_every_twentieth_of_the_budget_or_every_trial(total_steps, checks):
    steps = jnp.arange(1, total_steps + 1)
    due = pacing(total_steps, Pace(), last_link=False).due(steps, opened(1.0, searching=False))
    assert steps[due].tolist() == checks
