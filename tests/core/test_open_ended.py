"""`auto` without a budget: when it anneals, and when it is done."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmlr
from tests.core.verdicts import decide, opened, verdict
from tests.support import optimised

STEPS = np.arange(1, 12_001)


@optimised(static_argnames="pretrained")
def _scripted(values, noise, pretrained):
    tx = nmlr.auto(optax.sgd(1e-3), heldout_fn=lambda _, value: value, pretrained=pretrained)

    def step(carry, value):
        w, state = carry
        grads = noise * jax.random.normal(jax.random.key(state.num_updates), w.shape)
        updates, state = tx.update(grads, state, w, heldout_data=value)
        return (w + updates, state), nmlr.info(state)

    w = jnp.ones(50)
    return jax.lax.scan(step, (w, tx.init(w)), values)[1]


def scripted(values, noise=1.0, pretrained=None):
    """The info at each step, as the params diffuse and the held-out value follows `values`."""
    values = np.broadcast_to(np.float32(values), STEPS.shape)
    return jax.device_get(_scripted(values, noise, pretrained))


def end(infos):
    return STEPS[infos.done][0]


@pytest.mark.parametrize("noise", [0.0, 1.0], ids=["at rest", "diffusing"])
@pytest.mark.parametrize("value", [2.0, 0.0, -2.0])
def test_a_run_that_learns_nothing_ends_with_its_patience(value, noise):
    assert end(scripted(value, noise)) == 4096


@given(st.integers(100, 2000), st.sampled_from([1.0, 0.0, -100.0]))
def test_a_plateau_does_not_use_up_the_rate(length, level):
    infos = scripted(level - 100 * np.log(np.maximum(STEPS / length, 1)))
    steady = scripted(-np.log(STEPS))
    assert not infos.done.any() and infos.scale[length] > steady.scale[length] / 3


def test_a_noisy_value_that_keeps_falling_seldom_ends_a_young_run():
    """With checks 16 steps apart and eight misses allowed, half of these runs end."""
    noises = 0.015 * np.random.default_rng(0).normal(size=(30, len(STEPS)))
    assert sum(scripted(STEPS**-0.05 + noise).done[4000] for noise in noises) <= 3


@given(st.integers(200, 4000), st.sampled_from([0.5, 0.0, -3.0]))
def test_a_run_anneals_and_ends_soon_after_its_last_gain(last, level):
    infos = scripted(level + np.maximum(1 - STEPS / last, 0))
    assert 1.9 * last <= end(infos) <= 3 * (last + 200)
    assert infos.scale[end(infos) - 1] < infos.scale[last] / 8


def test_trained_weights_wait_for_no_plateau():
    assert end(scripted(2.0, pretrained=True)) < 1200


def test_checks_thin_out_after_the_search_and_with_the_steps():
    steps = sorted(set(scripted(1 / STEPS).check_step.tolist()))
    assert steps[:3] == [1, 16, 32] and steps[-3:] == [9216, 10240, 11264]
    assert [step for step in steps if 256 <= step <= 512] == [256, 320, 384, 448, 512]


@pytest.mark.parametrize(
    ("values", "step", "expected"),
    [
        ((10, 9, 9), 2048, (nmlr.KEEP, 2)),
        ((10, 9, 9), 2049, (nmlr.CUT, 0.7)),
        ((10, 5, 5), 500, (nmlr.CUT, 0.7)),
    ],
    ids=["plateau", "too long a plateau", "has learnt"],
)
def test_a_flat_value_lowers_the_rate_unless_little_is_gained_yet(values, step, expected):
    assert verdict(values, 0.01, step, None, False) == pytest.approx(expected)


def test_progress_lets_the_rate_rise_again_after_a_stall():
    state = opened(10, searching=False, misses_in_a_row=5, stalled=True)
    value, best = jnp.float32([4.9, 5])
    assert decide(state, value, best, 0.01, 20_000, None)[2] == 2
