"""`batched`, `info` and `plot`."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nmlr
from tests.support import Feeder


@settings(max_examples=10)
@given(size=st.integers(1, 20), batch_size=st.integers(1, 25))
def test_batched_gives_the_mean_over_all(size, batch_size):
    x = np.random.default_rng(size).normal(size=(size, 3)).astype("float32")
    heldout_fn = nmlr.batched(
        lambda w, shift, batch: jnp.mean(w * batch["x"] ** 2 + shift), batch_size
    )
    assert float(jax.jit(heldout_fn)(2.0, 1.0, {"x": x})) == pytest.approx(
        (2 * x**2 + 1).mean(), rel=1e-5
    )


def test_batched_holds_the_activations_of_one_batch():
    heldout_fn = jax.jit(nmlr.batched(lambda w, x: jnp.tanh(x @ w).mean(), 64))
    small, large = (
        heldout_fn.lower(jnp.ones((8, 512)), jnp.ones((size, 8))).compile().memory_analysis()
        for size in (256, 25_600)
    )
    # Two scalars for each of the 400 batches; their activations would take 52 MB.
    assert large.temp_size_in_bytes - small.temp_size_in_bytes <= 400 * 8


@pytest.mark.parametrize("data", [(np.ones(3), np.ones(4)), np.ones(0), 1.0, ()])
def test_batched_refuses_ragged_or_empty_data(data):
    with pytest.raises(ValueError, match="`heldout_data` must"):
        nmlr.batched(lambda w, batch: w, 2)(1.0, data)


def test_info_goes_into_a_logger():
    row = Feeder(nmlr.nonmonotone, "update")([2, 1, 3])[-1].as_dict("lr/")
    assert json.loads(json.dumps(row)) == row
    assert (row["lr/scale"], row["lr/reverts"], row["lr/reference"], row["lr/done"]) == (
        0.5,
        1,
        2,
        False,
    )


def test_info_before_any_check_claims_no_value():
    info = nmlr.info(nmlr.nonmonotone(optax.sgd(1.0)).init(0.0))
    assert np.isnan(info.best_value) and np.isnan(info.value) and info.checks == 0


@pytest.mark.parametrize("stacked", [False, True])
def test_plot_marks_cuts_and_reverts(stacked):
    infos = Feeder(nmlr.nonmonotone, "update", history=1)([3, 2, 1.999, np.nan, 1, 1e9])
    above, below = nmlr.plot(
        jax.tree.map(lambda *x: np.stack(x), *infos) if stacked else infos, rate=0.1
    ).axes
    cuts, reverts = (marks.get_offsets() for marks in above.collections)
    assert (cuts[:, 0].tolist(), reverts[:, 0].tolist()) == ([3], [4, 6])
    assert reverts[:, 1].tolist() == [above.get_ylim()[1]] * 2 and above.get_ylim()[1] < 4
    assert below.lines[0].get_ydata()[-1] == 0.1 / 8


def test_plot_needs_infos():
    with pytest.raises(ValueError, match="`infos` must"):
        nmlr.plot([])


def test_import_starts_no_backend_and_loads_no_extra():
    # `jax.distributed.initialize` and `jax_num_cpu_devices` both fail once a backend has started.
    code = (
        "import sys, jax, optax, nmlr; nmlr.auto(optax.sgd(1.0));"
        "jax.config.update('jax_num_cpu_devices', 2);"
        "assert not {'flax', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
