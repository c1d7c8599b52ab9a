"""`auto` tells weights that were trained briefly, and takes no rise of their loss for a hump."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from nmlr._judge import open_ledger
from nmlr._reading import applicable, read
from nmlr._spread import Corrections
from nmlr._state import PRETRAINED, WARM
from tests.support import wander

DRAWS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "uniform": lambda rng, shape: rng.uniform(-1, 1, shape),
    "positive": lambda rng, shape: rng.uniform(0, 1, shape),
    "heavy": lambda rng, shape: rng.laplace(size=shape),
    "sparse": lambda rng, shape: rng.normal(size=shape) * (rng.uniform(size=shape) < 0.1),
    "signs": lambda rng, shape: 0.1 * rng.choice([-1, 1], shape),
    "constant": lambda rng, shape: np.full(shape, 0.1),
}
SHAPES = [(64, 64), (8, 32), (500, 2), (3, 3, 8, 16)]


def fresh(seed=0, draw=DRAWS["uniform"]):
    rng = np.random.default_rng(seed)
    return [draw(rng, shape).astype("float32") for shape in SHAPES]


def uneven(matrix, axis=0):
    """With units of different strengths, and tails that are still light."""
    strengths = np.resize(np.float32([1, 0.5]), matrix.shape[axis])
    return np.moveaxis(np.moveaxis(matrix, axis, -1) * strengths, -1, axis)


def warm(seed=0, axis=0):
    return [uneven(matrix, axis) for matrix in fresh(seed)]


def looks_warm(params, **corrections):
    return read(params, params, Corrections(**corrections)).looks_warm


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@given(st.integers(0, 10**6), st.floats(-25, 1))
def test_independent_elements_do_not_look_warm(draw, seed, log_size):
    assert not looks_warm([matrix * np.float32(10**log_size) for matrix in fresh(seed, draw)])


@given(st.integers(0, 10**6), st.floats(-5, 1), st.sampled_from([0, -1]))
def test_uneven_rows_or_columns_look_warm(seed, log_size, axis):
    assert looks_warm([matrix * np.float32(10**log_size) for matrix in warm(seed, axis)])


@jax.jit
def after_steps(steps, seed):
    """A small network on a regression in which few inputs matter."""
    first, second, data = jax.random.split(jax.random.key(seed), 3)
    draw, x = jax.nn.initializers.lecun_normal(), jax.random.normal(data, (256, 16))
    params, tx = [draw(first, (16, 32)), draw(second, (32, 16))], optax.adam(0.01)

    def loss(params):
        return jnp.mean((jax.nn.relu(x @ params[0]) @ params[1] - x[:, :1] * x[:, 1:2]) ** 2)

    def step(_, carry):
        updates, state = tx.update(jax.grad(loss)(carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, steps, step, (params, tx.init(params)))[0]


@given(st.integers(0, 10**6))
def test_a_few_hundred_steps_make_a_network_look_warm(seed):
    assert looks_warm(after_steps(300, seed)) and not looks_warm(after_steps(0, seed))


def test_one_uneven_table_is_not_enough():
    assert not looks_warm(warm()[:1] + fresh()[1:])


@pytest.mark.parametrize(("bias", "found"), [(0, False), (1, False), (0.01, True)])
def test_a_leaf_of_zeros_or_ones_shows_a_fresh_model(bias, found):
    assert looks_warm([*warm(), np.full(8, bias, "float32")]) == found


@pytest.mark.parametrize(
    ("rest", "flag"),
    [(np.full(490_000, 0.5), WARM), (np.full(500_000, 0.5), PRETRAINED), (np.zeros(8), PRETRAINED)],
    ids=["small", "large", "new head"],
)
def test_heavy_tails_hold_a_model_tightly_if_it_is_large_or_has_a_new_head(rest, flag):
    params = [uneven(fresh(0, DRAWS["heavy"])[0])] * 2 + [rest.astype("float32")]
    ledger, _ = applicable(read(params, params, Corrections()), open_ledger(1.0))
    assert ledger.flags == flag


def test_pretrained_false_overrules_uneven_matrices():
    assert not looks_warm(warm(), pretrained=False)


@pytest.mark.parametrize("spec", [P("data"), P(None, "data")])
def test_sharded_matrices_look_as_whole_ones_do(spec):
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Explicit,))):
        found = [looks_warm(jax.device_put(params[:1] * 2, spec)) for params in (warm(), fresh())]
    assert found == [True, False]


def test_warm_weights_stray_two_thirds_as_far_and_info_says_so():
    (info, reading), (fresh_info, fresh_reading) = (wander(p[:1] * 2) for p in (warm(), fresh()))
    assert reading.spread.relative / fresh_reading.spread.relative == pytest.approx(2 / 3, 0.1)
    assert info.pretrained and not fresh_info.pretrained
