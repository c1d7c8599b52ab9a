"""One of two processes that train together on loopback: `python -m tests.core.host PORT RANK`."""

import functools
import sys

import jax
import numpy as np
import optax
from jax._src.lib import _jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import nmlr
from tests.support import RULES, at_full_rate, data, letters, loss, start


def main(port, rank):
    jax.config.update("jax_platforms", "cpu")
    # JAX has no option for gloo's address, which defaults to that of the host's name.
    gloo = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = Mesh(np.array(jax.devices()), ("data",))

    def spread(spec, tree):
        place = functools.partial(jax.make_array_from_process_local_data, NamedSharding(mesh, spec))
        return jax.tree.map(place, jax.device_get(tree))

    batch, heldout = spread(P("data"), (data(rank), data(2 + rank)))
    for name in ("nonmonotone", "auto"):
        tx = at_full_rate(RULES[name], optax.sgd(200.0), every=4, heldout_fn=loss)

        @jax.jit
        def step(params, state, batch, heldout, tx=tx):
            updates, state = tx.update(
                jax.grad(loss)(params, batch), state, params, heldout_data=heldout
            )
            return optax.apply_updates(params, updates), state

        params, infos = spread(P(), start()), []
        state = jax.jit(tx.init, out_shardings=NamedSharding(mesh, P()))(params)
        for _ in range(60):
            params, state = step(params, state, batch, heldout)
            infos.append(jax.device_get(nmlr.info(state)))
        print("result", letters(infos), np.asarray(params["w"].addressable_data(0)).tobytes().hex())

    # Alone, one host would keep the rate and the other revert.
    tx = nmlr.nonmonotone(optax.sgd(1.0), history=1)
    _, state = tx.check(*tx.check(0.0, tx.init(0.0), 1.0), (0.98, 1.01)[rank])
    assert nmlr.info(state).decision == nmlr.CUT
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
