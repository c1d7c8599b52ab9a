"""`auto` fades its push with the rate, if noise has made the progress uneven."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmlr
from nmlr._spread import Corrections
from nmlr.rules.auto import designed
from nmlr.rules.auto_design import Design
from nmlr.rules.auto_pacing import Pace
from tests.core.verdicts import decide, opened
from tests.support import optimised

UNFADING = Design(pace=Pace(fade_push=False))


@jax.jit
def stalled_after_each(values, step=500, spread=0.058):
    """In tracking, within 1,000 steps. The first value opens the window; the baseline is 100."""
    first = opened(values[0], searching=False, baseline=100.0)

    def check(carry, value):
        state = decide(carry[0], value, carry[1], spread, step, 1000)[0]
        return (state, jnp.minimum(carry[1], value)), state.stalled

    return jax.lax.scan(check, (first, values[0]), values[1:])[1]


def marks(values, **circumstances):
    stalled = stalled_after_each(np.float32(values), **circumstances)
    return "".join(".S"[each] for each in stalled.tolist())


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((50, 49, 48, 47.9, 47, 46), "..SSS"),
        ((50, 49, 48, 48.2, 47, 46), "..SSS"),
        ((-50, -51, -52, -52.1, -53), "..SS"),
        ((50, 25, 12, 11.9, 6), "...."),
        ((50, 49, 48, 47.9, 30), "..S."),
    ],
    ids=["falters", "rises", "negative", "brisk", "turns brisk"],
)
def test_slow_progress_that_falters_counts_as_stalled(values, expected):
    assert marks(values) == expected


@given(st.floats(0.7, 1), st.floats(0.05, 5))
def test_steady_progress_does_not(ratio, first_gain):
    assert marks(60 - first_gain * np.cumsum(ratio ** np.arange(6))) == "....."


def test_nothing_stalls_in_the_first_three_tenths():
    assert [marks((50, 49, 48, 47.9, 47), step=step) for step in (299, 300)] == ["....", "..SS"]


def test_a_stall_ends_once_a_climb_is_excused():
    assert marks((99, 99.1, 102, 104, 106), spread=0.01) == "SS.."


@functools.partial(jax.jit, static_argnames="pretrained")
def pushes(grain, pretrained=None):
    """For each quarter, over those without the fade. The value falls in stairs of this width."""

    def run(design):
        design = dataclasses.replace(design, corrections=Corrections(pretrained=pretrained))
        tx = designed(design, optax.sgd(1e-9), total_steps=2000, heldout_fn=lambda _, value: value)

        def step(carry, index):
            w, state = carry
            value = 10 - index // grain * grain / 2000
            update, state = tx.update(jnp.float32(1), state, w, heldout_data=value)
            return (w + update, state), update + 1e-9 * nmlr.info(state).scale

        w = jnp.float32(0)
        return jax.lax.scan(step, (w, tx.init(w)), jnp.arange(2000))[1].reshape(4, -1).sum(1)

    return run(Design()) / run(UNFADING)


def test_the_push_fades_in_the_second_half_and_only_after_a_stall():
    assert pushes(1).tolist() == pytest.approx([1] * 4, 1e-3)
    first, second, third, last = pushes(300).tolist()
    assert [first, second] == pytest.approx([1, 1], 1e-3) and 0.4 < third < 0.8 and last < 0.25


def test_pretrained_weights_keep_the_push():
    assert pushes(300, pretrained=True).tolist() == pytest.approx([1] * 4, 1e-3)


def test_the_fade_lowers_the_error_that_noise_leaves():
    def error(design, key):
        def step(carry, key):
            w, state = carry
            updates, state = tx.update(w - 1 + jax.random.normal(key, w.shape), state, w)
            return (w + updates, state), None

        def excess(w):
            return jnp.mean((w - 1) ** 2)

        tx = designed(design, optax.sgd(0.01), total_steps=2000, heldout_fn=lambda w: 1 + excess(w))
        w = jnp.zeros(200)
        state = jax.lax.scan(step, (w, tx.init(w)), jax.random.split(key, 2000))[0][1]
        return excess(nmlr.best_params(state))

    errors = optimised(lambda key: (error(Design(), key), error(UNFADING, key)))
    faded, unfaded = np.mean([errors(jax.random.key(seed)) for seed in range(5)], 0)
    assert faded < 0.8 * unfaded
