"""Equinox, from a rate that is far too high."""

import equinox as eqx
import jax
import optax
from sklearn.datasets import load_digits

import nmlr

x, y = load_digits(return_X_y=True)
train, heldout = (x[300:] / 16, y[300:]), (x[:300] / 16, y[:300])
initial, static = eqx.partition(
    eqx.nn.MLP(64, 10, 32, 1, jax.nn.tanh, key=jax.random.key(0)), eqx.is_array
)


def loss(params, batch):
    logits = jax.vmap(eqx.combine(params, static))(batch[0])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


@eqx.filter_jit
def train_step(tx, params, state, batch, heldout=None):
    updates, state = tx.update(jax.grad(loss)(params, batch), state, params, heldout_data=heldout)
    return eqx.apply_updates(params, updates), state


def checks_in_the_step():
    tx = nmlr.nonmonotone(optax.adam(10.0), every=10, heldout_fn=loss)
    params, state = initial, tx.init(initial)
    for _ in range(300):
        params, state = train_step(tx, params, state, train, heldout)
    return state


def checks_in_your_loop():
    tx = nmlr.nonmonotone(optax.adam(10.0))
    params, state = initial, tx.init(initial)
    for _ in range(30):
        params, state = tx.check(params, state, loss(params, heldout))
        for _ in range(10):
            params, state = train_step(tx, params, state, train)
    return state


def best_loss(state):
    return loss(nmlr.best_params(state), heldout)


if __name__ == "__main__":
    for state in (checks_in_the_step(), checks_in_your_loop()):
        print(nmlr.info(state), f"\nbest model: {best_loss(state):.5g}")
