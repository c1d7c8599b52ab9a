"""If noise has made the progress uneven, `auto` fades its push and averages for longer."""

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

STEPS = 2000
EVEN, UNEVEN = 1, 300  # The widths of the stairs in which the held-out value falls.
UNFADING = Design(pace=Pace(fade_push=False))
SHORT_AVERAGE = Design(pace=Pace(long_average=False))
PRETRAINED = Design(corrections=Corrections(pretrained=True))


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


@functools.partial(jax.jit, static_argnums=0)
def downhill(design, grain):
    """For each step down a constant slope: the scale, the push, the param and its average."""
    tx = designed(design, optax.sgd(1e-9), total_steps=STEPS, heldout_fn=lambda _, value: value)

    def step(carry, index):
        w, state = carry
        value = 10 - index // grain * grain / STEPS
        update, state = tx.update(jnp.float32(1), state, w, heldout_data=value)
        scale, mean = nmlr.info(state).scale, state.average.mean_model[0]
        return (w + update, state), {
            "scale": scale,
            "push": update + 1e-9 * scale,
            "w": w,
            "mean": mean,
        }

    w = jnp.float32(0)
    return jax.lax.scan(step, (w, tx.init(w)), jnp.arange(STEPS))[1]


def pushes(design, grain):
    """For each quarter, over those without the fade."""
    unfading = dataclasses.replace(design, pace=UNFADING.pace)
    faded, full = (
        downhill(each, grain)["push"].reshape(4, -1).sum(1) for each in (design, unfading)
    )
    return (faded / full).tolist()


def test_the_push_fades_in_the_second_half_and_only_after_a_stall():
    assert pushes(Design(), EVEN) == pytest.approx([1] * 4, 1e-3)
    first, second, third, last = pushes(Design(), UNEVEN)
    assert [first, second] == pytest.approx([1, 1], 1e-3) and 0.4 < third < 0.8 and last < 0.25


def test_pretrained_weights_keep_the_push():
    assert pushes(PRETRAINED, UNEVEN) == pytest.approx([1] * 4, 1e-3)


each_kind_of_run = pytest.mark.parametrize(
    ("design", "grain", "noisy"),
    [(Design(), UNEVEN, True), (Design(), EVEN, False), (PRETRAINED, UNEVEN, False)],
    ids=["noisy", "steady", "pretrained"],
)


@each_kind_of_run
def test_only_a_noisy_run_anneals_along_a_parabola(design, grain, noisy):
    scales = downhill(design, grain)["scale"][STEPS // 2 :]
    spent = np.arange(STEPS // 2) / (STEPS // 2)
    np.testing.assert_allclose(scales / scales[0], 1 - spent ** (2 if noisy else 1), atol=1e-5)


@each_kind_of_run
def test_only_a_noisy_run_doubles_the_memory_and_only_as_it_anneals(design, grain, noisy):
    run = downhill(design, grain)

    def memory(step):
        """In steps, from the share of their lead by which the params move the average."""
        stride, before = 8 if step < 1152 else 16, run["mean"][step - 2]
        return stride * (run["w"][step - 1] - before) / (run["mean"][step - 1] - before)

    assert memory(992) == pytest.approx(992 / 18, 1e-3)
    assert memory(1504) == pytest.approx(1504 / (9 if noisy else 18), 1e-3)


@optimised(static_argnums=0)
def error_in_noise(design, key):
    def step(carry, key):
        w, state = carry
        updates, state = tx.update(w - 1 + jax.random.normal(key, w.shape), state, w)
        return (w + updates, state), None

    def excess(w):
        return jnp.mean((w - 1) ** 2)

    tx = designed(design, optax.sgd(0.01), total_steps=STEPS, heldout_fn=lambda w: 1 + excess(w))
    w = jnp.zeros(200)
    state = jax.lax.scan(step, (w, tx.init(w)), jax.random.split(key, STEPS))[0][1]
    return excess(nmlr.best_params(state))


@pytest.mark.parametrize(
    ("without", "share"), [(UNFADING, 0.8), (SHORT_AVERAGE, 0.96)], ids=["fade", "long average"]
)
def test_each_lowers_the_error_that_noise_leaves(without, share):
    def error(design):
        return np.mean([error_in_noise(design, jax.random.key(seed)) for seed in range(5)])

    assert error(Design()) < share * error(without)
