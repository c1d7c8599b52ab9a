"""What `auto` promises beyond the contract of all rules."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmlr
from nmlr.rules.auto_design import Design
from tests.core.verdicts import verdict
from tests.support import letters, loss, optimised, scan, start, stepper, train


@jax.jit
def final_loss(rate):
    return nmlr.info(
        train(nmlr.auto(optax.sgd(rate), total_steps=400, heldout_fn=loss), steps=400)[1]
    ).best_value


@given(st.floats(-4, 3))
def test_any_starting_rate_converges(exponent):
    assert final_loss(10.0**exponent) < 1e-4 * loss(start())


@pytest.mark.thorough
@jax.disable_jit()  # Two compiled programs need not round alike.
def test_a_score_is_treated_as_its_negated_loss():
    def run(**options):
        return train(nmlr.auto(optax.sgd(1.0), total_steps=20, **options), steps=20)[0]["w"]

    assert (run(heldout_fn=loss) == run(heldout_fn=lambda p: -loss(p), mode="max")).all()


def scales_after(values):
    """Times 512. Scripted checks move no params, so they see no spread."""
    tx = nmlr.auto(optax.sgd(1.0), total_steps=1000)
    state, infos = tx.init(0.0), []
    for value in values:
        _, state = tx.check(0.0, state, value)
        infos.append(nmlr.info(state))
    return letters(infos), [512 * float(info.scale) for info in infos]


def test_search_then_tracking():
    decisions, scales = scales_after((10, 9.99, 9, 7, 8, 6, 5, 5.5, 9))
    assert decisions == "KKKRKKCR"
    assert scales == pytest.approx([1, 16, 64, 256, 32, 48, 72, 50.4, 25.2])


def test_a_plateau_neither_ends_the_search_nor_lowers_the_rate():
    _, scales = scales_after((10, 8, *[8.001] * 3, 9, *[8.001] * 2))
    assert scales == [1, 4, 16, 64, 256, 32, 48, 72]


@pytest.mark.parametrize("setback", [(39, 39, 39), (39, 30, 25)], ids=["dead", "slow to recover"])
def test_a_setback_inside_the_window_is_reverted_once_it_fills_it(setback):
    decisions, _ = scales_after((80, 40, 50, 24, 19, *setback, 18))
    assert decisions == "KRKKCCRK"


@pytest.mark.parametrize(("searching", "factor"), [(True, 4), (False, 0.75)])
def test_a_matrix_that_strays_by_its_own_size_counts_only_after_the_search(searching, factor):
    assert verdict((10.0, 5, 4), 0.001, 900, 9000, searching, by_matrix=0.2) == (nmlr.KEEP, factor)


@pytest.mark.parametrize(
    ("step", "total_steps", "share"),
    [(200, 2000, 3 ** (-2 / 3)), (600, 2000, 1), (800, 10**5, 1), (400, None, 3**-0.5)],
)
def test_a_fresh_transformer_warms_up_to_the_full_spread(step, total_steps, share):
    plain, warming = (
        verdict((10.0, 5, 4), 0.029, step, total_steps, False, fresh_transformer=found)[1]
        for found in (False, True)
    )
    assert warming / plain == pytest.approx(share, 1e-3)


@pytest.mark.parametrize(
    ("total_steps", "slow", "decision"),
    [(300, False, nmlr.REVERT), (3000, False, nmlr.KEEP), (3000, True, nmlr.REVERT)],
)
def test_a_spread_counts_for_more_over_a_horizon_that_is_short_for_the_momentum(
    total_steps, slow, decision
):
    assert (
        verdict((3.0, 2.0, 1.8), 0.05, total_steps // 20, total_steps, True, slow_momentum=slow)[0]
        == decision
    )


@given(st.floats(-15, 15), st.floats(-20, 20))
@pytest.mark.parametrize(
    ("best", "factor"), [(10, 2), (8.5, 4 / 3), (7.5, 0.8), (6, 0.8), (5, 0.8)]
)
def test_leaving_a_plateau_raises_the_rate_whatever_the_units(best, factor, offset, log_unit):
    values = [(value + offset) * 10.0**log_unit for value in (10, best, 5)]
    spread = Design.track_spread / 0.8
    assert verdict(values, spread, 20_000, 100_000, False)[1] == pytest.approx(factor, 1e-3)


def test_a_first_gain_within_the_noise_is_no_breakout():
    spread = Design.track_spread / 0.8
    assert verdict((10, 10, 9.95), spread, 20_000, 100_000, False)[1] == pytest.approx(0.8, 1e-3)


@functools.partial(jax.jit, static_argnames="steps")
def wander(rate=1e-3, size=1.0, frozen=0.0, steps=2000):
    """The last params and all infos, as one leaf diffuses and the held-out value always falls."""
    tx = nmlr.auto(optax.sgd(rate), total_steps=2000, heldout_fn=lambda _, step: 1 / step)

    def step(carry, index):
        params, state = carry
        grads = [jax.random.normal(jax.random.key(index), (500,)), jnp.zeros(500)]
        updates, state = tx.update(grads, state, params, heldout_data=index + 1.0)
        return (optax.apply_updates(params, updates), state), nmlr.info(state)

    params = [jnp.full(500, size), jnp.full(500, frozen)]
    (params, _), infos = jax.lax.scan(step, (params, tx.init(params)), jnp.arange(steps))
    return params, infos


def test_the_trial_that_strays_is_undone_though_the_value_fell():
    _, infos = wander()
    undone = jnp.argmax(infos.reverts)
    assert infos.reverts[-1] == 1 and infos.value[undone] < infos.best_value[undone]
    assert 0.25 <= infos.scale[undone] / infos.scale[undone - 1] <= 0.5


def test_checks_thin_out_after_the_search_and_again_in_the_second_half():
    steps = sorted(set(wander()[1].check_step.tolist()))
    assert steps[:4] == [1, 20, 40, 60]
    assert steps[-8:] == [800, 900, 1000, 1200, 1400, 1600, 1800, 2000]


@given(st.floats(-3, 1), st.floats(-2, 2), st.sampled_from([0.0, 1.0, 1e4]))
def test_the_rate_follows_the_size_of_the_params_that_move(exponent, log_size, frozen):
    size = 10.0**log_size
    first_rate = size * 10.0**exponent
    (_, unmoved), infos = wander(first_rate, size, frozen, steps=1000)  # Until tracking ends.
    rate = first_rate * infos.scale[-1]
    assert 0.005 < rate / size < 0.05
    assert (unmoved == frozen).all()


@functools.partial(jax.jit, static_argnums=0)
def share_of_the_loss_left(optimizer, origin, goal):
    def objective(w):
        return jnp.mean(jnp.logspace(0, -2, 20) * (w - goal * jnp.linspace(1, 2, 20)) ** 2)

    def step(w, state):
        updates, state = tx.update(jax.grad(objective)(w), state, w)
        return w + updates, state

    tx = nmlr.auto(optimizer(1e-3), total_steps=1000, heldout_fn=objective)
    w = jnp.linspace(1.0, 2.0, 20) * origin
    return nmlr.info(scan(step, w, tx.init(w), 1000)[1]).best_value / objective(w)


@pytest.mark.parametrize(("origin", "goal"), [(0, 3), (1e-3, 100), (3, 0), (100, 101)])
@pytest.mark.parametrize("optimizer", [optax.sgd, optax.adam])
def test_the_size_of_the_params_does_not_hold_back_a_long_way(optimizer, origin, goal):
    assert share_of_the_loss_left(optimizer, float(origin), float(goal)) < 1e-6


def test_the_push_follows_the_trend_and_ends_with_the_budget():
    tx = nmlr.auto(optax.sgd(1e-9), total_steps=2000, heldout_fn=lambda w: w)

    def step(carry, _):
        w, state = carry
        updates, state = tx.update(jnp.float32(1), state, w)
        return (w + updates, state), (updates, -1e-9 * nmlr.info(state).scale)

    w = jnp.float32(0)
    _, (updates, scaled) = jax.lax.scan(step, (w, tx.init(w)), length=2100)
    pushed = ~jnp.isclose(updates, scaled, atol=0)
    assert (updates <= scaled)[pushed].all() and 0.02 < pushed[1000:2000].mean() < 0.2
    assert updates[:2000].sum() < 1.5 * scaled[:2000].sum() and not updates[2000:].any()


@pytest.mark.parametrize(
    ("hold", "held"),
    [
        (optax.scale_by_schedule(lambda n: n < 500), lambda n: n >= 500),
        (optax.apply_every(3), lambda n: n % 3 < 2),
    ],
    ids=["frozen in mid-run", "accumulating"],
)
def test_what_the_inner_optimizer_holds_still_is_not_pushed(hold, held):
    tx = nmlr.auto(optax.chain(optax.sgd(1e-6), hold), total_steps=1000, heldout_fn=lambda w: w)

    def step(carry, _):
        w, state = carry
        updates, state = tx.update(jnp.float32(1), state, w)
        return (w + updates, state), updates

    w = jnp.float32(0)
    _, updates = jax.lax.scan(step, (w, tx.init(w)), length=1000)
    assert ((updates == 0) == held(jnp.arange(1000))).all()


def test_no_trend_outlives_a_revert():
    tx = nmlr.auto(optax.sgd(512.0), total_steps=1000, heldout_fn=lambda w: w**2)

    def step(carry, gradient):
        w, state = carry
        updates, state = tx.update(gradient, state, w)
        return (w + updates, state), None

    w = jnp.float32(1)
    (w, state), _ = jax.lax.scan(step, (w, tx.init(w)), jnp.zeros(500).at[3].set(1e6))
    assert nmlr.info(state).reverts == 1 and w == nmlr.info(state).value == 1


@pytest.mark.parametrize("momentum", [0.9, 0.99])
def test_statistics_that_settle_into_a_higher_loss_do_not_stop_the_search(momentum):
    def step(w, state):
        settled = 1 - momentum * (1 - nmlr.model_state(state))
        updates, state = tx.update(2 * w, state, w, model_state=settled)
        return w + updates, state

    tx = nmlr.auto(
        optax.sgd(1e-3),
        total_steps=1000,
        model_state=jnp.float32(0),
        heldout_fn=lambda w, settled: (1 + settled) * w**2,
    )
    w = jnp.float32(1)
    assert nmlr.info(scan(step, w, tx.init(w), 1000)[1]).best_value < 1e-6


def test_a_rate_that_would_kill_the_network_is_never_reached_unjudged():
    x = jax.random.normal(jax.random.key(0), (128, 8))
    labels = (x[:, 0] * x[:, 1] > 0).astype(int)
    params = [
        jax.random.normal(jax.random.key(i), s) / 3
        for i, s in enumerate([(8, 16), (16, 16), (16, 2)])
    ]

    def objective(w):
        logits = jax.nn.relu(jax.nn.relu(x @ w[0]) @ w[1]) @ w[2]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(params, state):
        updates, state = tx.update(jax.grad(objective)(params), state, params)
        return optax.apply_updates(params, updates), state

    tx = nmlr.auto(optax.adam(10.0), total_steps=500, heldout_fn=objective)
    assert objective(nmlr.best_params(scan(step, params, tx.init(params), 500)[1])) < 0.1 * jnp.log(
        2
    )


@pytest.mark.parametrize("total_steps", [2, 7, 101])
def test_the_budget_ends_on_a_check_and_later_steps_move_nothing(total_steps):
    tx = nmlr.auto(optax.sgd(1.0), total_steps=total_steps, heldout_fn=loss)
    step, params, state = jax.jit(stepper(tx)), start(), tx.init(start())
    for _ in range(total_steps):
        params, state = step(params, state)
    info = nmlr.info(state)
    assert info.check_step == total_steps and info.done
    settled, state = step(*step(params, state))
    assert nmlr.info(state).scale == 0
    assert (step(settled, state)[0]["w"] == settled["w"]).all()


def test_a_check_judges_the_running_average():
    tx = nmlr.auto(optax.sgd(512.0), total_steps=400, heldout_fn=lambda w: w)
    params, state = jnp.float32(100), tx.init(jnp.float32(100))
    for _ in range(4):
        updates, state = tx.update(jnp.float32(1), state, params)
        params += updates
    assert nmlr.info(state).value == nmlr.best_params(state)
    assert nmlr.best_params(state) == pytest.approx(100 / 8 + 99 / 8 + 98 / 4 + 97 / 2, abs=0.01)


def test_without_a_budget_it_anneals_when_progress_stalls():
    def step(carry, key):
        w, state = carry
        updates, state = tx.update(2 * w + jax.random.normal(key, w.shape), state, w)
        return (w + updates, state), nmlr.info(state)

    tx = nmlr.auto(optax.sgd(1e-3), heldout_fn=lambda w: 1 + jnp.mean(w**2))
    w = jnp.full(20, 5.0)
    _, infos = jax.lax.scan(step, (w, tx.init(w)), jax.random.split(jax.random.key(0), 20_000))
    assert infos.done[-1] and not infos.done[200]
    assert infos.scale[-1] < 0.01 * infos.scale.max() and infos.best_value[-1] < 1.01
    assert infos.checks[-1] < 100


@jax.jit
def noisy_fit(rate, offset):
    """The loss of a small ReLU network on noisy labels, with `offset` added to what checks see."""
    keys = jax.random.split(jax.random.key(0), 4)
    x = jax.random.normal(keys[0], (4096, 8))
    y = abs(x[:, 0]) + x[:, 1] * x[:, 2] + 0.5 * jax.random.normal(keys[1], (4096,))

    def objective(params, rows):
        return jnp.mean((jax.nn.relu(x[rows] @ params[0]) @ params[1] - y[rows]) ** 2)

    def step(params, state):
        rows = (16 * state.num_updates + jnp.arange(16)) % 3072
        updates, state = tx.update(jax.grad(objective)(params, rows), state, params)
        return optax.apply_updates(params, updates), state

    heldout = jnp.arange(3072, 4096)
    tx = nmlr.auto(
        optax.adam(rate), total_steps=1000, heldout_fn=lambda p: objective(p, heldout) + offset
    )
    params = [jax.random.normal(keys[2], (8, 32)) / 3, jax.random.normal(keys[3], (32,)) / 6]
    return objective(nmlr.best_params(scan(step, params, tx.init(params), 1000)[1]), heldout)


@given(st.floats(-4, 0), st.floats(2, 4), st.sampled_from([-1, 1]))
def test_a_constant_in_the_loss_hardly_changes_the_result(exponent, log_offset, sign):
    rate = 10.0**exponent
    assert noisy_fit(rate, sign * 10.0**log_offset) < 1.1 * noisy_fit(rate, 0.0)


@pytest.mark.parametrize(
    ("value", "certain", "decision"),
    [(998.9, 0.1, nmlr.REVERT), (998.0, 0.1, nmlr.KEEP), (998.9, 0.01, nmlr.KEEP)],
    ids=["strays", "gains keep pace", "vectors near zero"],
)
def test_straying_while_the_gains_are_small(value, certain, decision):
    assert verdict((1000.0, 999.0, value), 0.1, 5000, 100_000, True, certain=certain)[0] == decision


@functools.cache
def weak_examples():
    """All runs read one pool; to draw each batch would take most of their time."""
    truth = 0.1 * jnp.sin(jnp.arange(10.0))
    keys = jax.random.split(jax.random.key(0))
    inputs = jax.random.normal(keys[0], (2**18, 10))
    return truth, inputs, jax.random.logistic(keys[1], (len(inputs),)) < inputs @ truth


def weak_signal(rate, seed, examples):
    """The share of the possible gain that a short logistic regression from zero misses."""
    truth, *pool = examples
    starts = jax.random.randint(jax.random.key(seed), (300,), 0, len(pool[0]) - 64)

    def step(w, state):
        x, y = (jax.lax.dynamic_slice_in_dim(part, starts[state.num_updates], 64) for part in pool)
        updates, state = tx.update(x.T @ (jax.nn.sigmoid(x @ w) - y) / 64, state, w)
        return w + updates, state

    def missed(w):
        return jnp.sum((w - truth) ** 2) / jnp.sum(truth**2)

    tx = nmlr.auto(
        optax.adam(rate), total_steps=300, heldout_fn=lambda w: 0.687 + 0.006 * missed(w)
    )
    return missed(nmlr.best_params(scan(step, 0 * truth, tx.init(0 * truth), 300)[1]))


def test_noisy_first_steps_from_zero_do_not_end_the_search():
    """About 2% of the runs miss this much anyway, and 7% if any spread can end the search."""
    seeds = jnp.arange(2000)
    missed = optimised(jax.vmap(weak_signal, (0, 0, None)))(
        10.0 ** (-seeds / 500), seeds, weak_examples()
    )
    assert (missed >= 0.3).mean() < 0.04


@optimised
def mean_missed(rate, seeds, examples):
    return jax.vmap(weak_signal, (None, 0, None))(rate, seeds, examples).mean()


@given(st.floats(-4, -3), st.integers(0, 1000))
def test_low_starts_on_a_weak_signal_gain_most_of_it_on_average(exponent, seed):
    """A search that ends at once leaves these rates too low. Single runs miss up to 0.7 anyway."""
    assert mean_missed(10.0**exponent, seed + jnp.arange(21), weak_examples()) < 0.3
