"""Replicas agree, and shards stay where they are."""

import functools
import re
import socket
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import nmlr
from nmlr._reading import read
from nmlr._spread import Corrections
from tests.support import (
    at_full_rate,
    data,
    each_rule,
    loss,
    main_rules,
    scan,
    start,
    thorough,
    unstable,
)

CPUS = jax.devices("cpu")
DEVICES = jax.devices()[:4] if jax.device_count() >= 4 else CPUS
DRIFT = 1e-3  # Of the held-out targets, so that `auto` evaluates twice.


def mesh_of(kind=AxisType.Auto):
    return Mesh(np.array(DEVICES), ("data",), axis_types=(kind,))


def run(tx, params, state, batch, heldout, axis=None, drift=DRIFT):
    def step(params, state):
        mean = (lambda x: x) if axis is None else functools.partial(jax.lax.pmean, axis_name=axis)
        grads = mean(jax.grad(lambda params: mean(loss(params, batch)))(params))
        drifted = heldout[0], heldout[1] * (1 + drift * state.num_updates)
        updates, state = tx.update(grads, state, params, heldout_fn=loss, heldout_data=drifted)
        return optax.apply_updates(params, updates), state

    return scan(step, params, state, 30)


@functools.cache
def on_one_device(rule):
    tx = unstable(rule)
    compiled, results = jax.jit(functools.partial(run, tx)), {}
    for drift in (0.0, DRIFT):
        params, state = compiled(start(), tx.init(start()), data(), data(1), drift=drift)
        assert nmlr.info(state).reverts > 0
        results[drift] = jax.device_get((params, nmlr.info(state)))
    return results


def assert_as_on_one_device(rule, params, info, drift=DRIFT):
    chex.assert_trees_all_close(
        jax.device_get((params, info)), on_one_device(rule)[drift], rtol=2e-3, atol=1e-4
    )


@each_rule
def test_pmap(rule):
    tx = unstable(rule, axis_name="data")
    shards = jax.tree.map(lambda x: x.reshape(4, 4, -1), (data(), data(1)))
    params = jax.tree.map(lambda x: jnp.stack([x] * 4), start())
    state = jax.pmap(tx.init, devices=DEVICES)(params)
    params, state = jax.pmap(functools.partial(run, tx, axis="data"), "data", devices=DEVICES)(
        params, state, *shards
    )
    result = jax.device_get((params, nmlr.info(state)))
    assert all((leaf == leaf[0]).all() for leaf in jax.tree.leaves(result))
    assert_as_on_one_device(rule, *jax.tree.map(lambda x: x[0], result))


@main_rules
def test_shard_map(rule):
    tx, specs = unstable(rule, axis_name="data"), (P(), P(), P("data"), P("data"), P())

    @jax.jit
    @jax.shard_map(mesh=mesh_of(), in_specs=specs, out_specs=P())
    def mapped(params, state, batch, heldout, drift):
        return run(tx, params, state, batch, heldout, "data", drift)

    for drift in (0.0, DRIFT):
        params, state = mapped(start(), tx.init(start()), data(), data(1), drift)
        assert_as_on_one_device(rule, params, nmlr.info(state), drift)


@main_rules
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_jit_with_sharded_data(rule, kind):
    tx = unstable(rule)
    with jax.set_mesh(mesh_of(kind)):
        params = jax.device_put(start(), P())
        batches = jax.device_put((data(), data(1)), P("data"))
        params, state = jax.jit(functools.partial(run, tx))(params, tx.init(params), *batches)
        info = nmlr.info(state)
    assert_as_on_one_device(rule, params, info)


@main_rules
@pytest.mark.parametrize(
    ("shape", "gathered", "kind"),  # A reduction may gather one number from each device.
    [
        ((8, 8), {"f32[4,1]"}, AxisType.Explicit),
        ((512, 256), {"f32[4,1]", "pred[4,1]"}, AxisType.Auto),
        thorough((8, 8), {"f32[4,1]"}, AxisType.Auto),
        thorough((512, 256), {"f32[4,1]", "pred[4,1]"}, AxisType.Explicit),
    ],
)
def test_sharded_params_are_never_gathered(rule, kind, shape, gathered):
    def size(w):
        return jnp.mean(w**2)

    tx = at_full_rate(rule, optax.adam(20.0), every=4, heldout_fn=size)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(w, state):
        updates, state = tx.update(jax.grad(size)(w), state, w)
        return w + updates, state

    with jax.set_mesh(mesh_of(kind)):
        w = jax.device_put(
            np.linspace(1, 2, np.prod(shape), dtype="float32").reshape(shape), P("data")
        )
        sharding, state = w.sharding, tx.init(w)
        for _ in range(40):
            w, state = jax.block_until_ready(step(w, state))
        assert nmlr.info(state).reverts > 0
        program = step.lower(w, state).compile().as_text()
        assert set(re.findall(r"(\w+\[[\d,]*\])\S* all-gather", program)) <= gathered
        for leaf in jax.tree.leaves((state, nmlr.best_params(state), tx.check(w, state, 9.0))):
            assert leaf.shape != shape or leaf.sharding.is_equivalent_to(sharding, 2)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_tiny_leaves_of_one_shape_may_be_sharded_differently(kind):
    mean, params = np.random.default_rng(0).normal(size=(2, 5, 8, 8)).astype("float32")
    specs = [P("data"), P(), P(None, "data"), P("data"), P()]
    expected = jax.device_get(read(list(mean), list(params), Corrections()))
    with jax.set_mesh(mesh_of(kind)):
        got = read(*(jax.device_put(list(x), specs) for x in (mean, params)), Corrections())
    chex.assert_trees_all_close(jax.device_get(got), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("values", "decision"), [([0.98, 1.01] * 2, nmlr.CUT), ([0.98, np.nan, 0.9, 0.9], nmlr.REVERT)]
)
def test_replicas_that_see_different_values_decide_alike(values, decision):
    tx = nmlr.nonmonotone(optax.sgd(1.0), history=1, axis_name="data")

    def decide(value):
        params, state = tx.check(0.0, tx.init(0.0), 1.0)
        return nmlr.info(tx.check(params, state, value)[1]).decision

    assert jax.pmap(decide, "data", devices=DEVICES)(np.array(values)).tolist() == [decision] * 4


@main_rules
def test_a_nan_on_one_shard_reverts_all_and_hangs_none(rule):
    tx = rule(optax.adam(0.1), every=4, axis_name="data", heldout_fn=lambda w: jnp.sum(w**2))

    def shard(w, factor):
        def step(carry, index):
            w, state = carry
            updates, state = tx.update(2 * w * jnp.where(index == 5, factor, 1), state, w)
            return (w + updates, state), None

        (w, state), _ = jax.lax.scan(step, (w, tx.init(w)), jnp.arange(200))
        return w, nmlr.info(state).reverts[None]

    mapped = jax.shard_map(shard, mesh=mesh_of(), in_specs=P("data"), out_specs=P("data"))
    w, reverts = jax.device_get(jax.jit(mapped)(np.ones(4, "float32"), np.array([1, np.nan, 1, 1])))
    assert (reverts == reverts[0]).all() and reverts[0] > 0
    assert (w == w[0]).all() and abs(w[0]) < 0.1


def test_an_offloaded_snapshot_stays_sharded():
    tx = nmlr.nonmonotone(optax.adam(1.0), offload=True)
    with jax.set_mesh(mesh_of()):
        w = jax.device_put(np.ones((8, 8), "float32"), P("data"))
        _, state = jax.jit(tx.check)(w, tx.init(w), 1.0)
        sharding = state.snapshot.best_model[0].sharding
    assert (sharding.memory_kind, sharding.shard_shape((8, 8))) == ("pinned_host", (2, 8))


def test_a_forgotten_axis_name_is_refused_and_independence_can_be_declared():
    def decide(value, **options):
        tx = nmlr.nonmonotone(optax.sgd(1.0), **options)
        return nmlr.info(tx.check(*tx.check(0.0, tx.init(0.0), 1.0), value)[1]).decision

    values = np.array([0.5, 2, 0.5, 2])
    spread = jax.shard_map(
        lambda x: decide(x[0])[None], mesh=mesh_of(), in_specs=P("data"), out_specs=P("data")
    )
    for mapped in (
        jax.pmap(decide, devices=DEVICES),
        jax.pmap(decide, "data", devices=DEVICES),
        spread,
    ):
        with pytest.raises(ValueError, match="`axis_name` must be given"):
            mapped(values)
    independent = jax.pmap(functools.partial(decide, axis_name=()), devices=DEVICES)
    assert independent(values).tolist() == [nmlr.KEEP, nmlr.REVERT] * 2


def test_two_processes_end_alike():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    command = [sys.executable, "-m", "tests.core.host", port]
    root = Path(__file__).parents[2]
    hosts = [
        subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True, cwd=root)
        for rank in "01"
    ]
    try:
        outputs = [host.communicate(timeout=180)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]
    first, second = (
        [line for line in out.splitlines() if line.startswith("result")] for out in outputs
    )
    assert first == second and len(first) == 2
    assert all("K" in line and "R" in line for line in first)
