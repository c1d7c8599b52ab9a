"""Flax Linen with a stock TrainState and BatchNorm, from a rate that is far too high."""

import flax.linen as nn
import jax
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits

import nmlr

x, y = load_digits(return_X_y=True)
train, heldout = (x[300:] / 16, y[300:]), (x[:300] / 16, y[:300])


class Network(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        x = nn.BatchNorm(use_running_average=not training, momentum=0.5)(nn.Dense(32)(x))
        return nn.Dense(10)(nn.relu(x))


def loss(params, stats, batch, training=False):
    variables = {"params": params, "batch_stats": stats}
    logits, changed = Network().apply(variables, batch[0], training, mutable="batch_stats")
    value = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()
    return (value, changed["batch_stats"]) if training else value


@jax.jit
def train_step(state, batch, heldout=None):
    # The optimizer state carries the statistics, so a revert cannot leave them behind.
    stats = nmlr.model_state(state)
    grads, stats = jax.grad(loss, has_aux=True)(state.params, stats, batch, training=True)
    return nmlr.apply_gradients(state, grads=grads, model_state=stats, heldout_data=heldout)


def create(rule, **options):
    variables = Network().init(jax.random.key(0), train[0], training=False)
    tx = rule(optax.sgd(100.0, momentum=0.9), model_state=variables["batch_stats"], **options)
    return TrainState.create(apply_fn=Network().apply, params=variables["params"], tx=tx)


def checks_in_the_step():
    state = create(nmlr.nonmonotone, every=10, heldout_fn=loss)
    for _ in range(300):
        state = train_step(state, train, heldout)
    return state


def checks_in_your_loop():
    state = create(nmlr.nonmonotone)
    for _ in range(30):
        value = loss(state.params, nmlr.model_state(state), heldout)
        params, state = state.tx.check(state.params, state, value)
        state = state.replace(params=params)
        for _ in range(10):
            state = train_step(state, train)
    return state


def best_loss(state):
    return loss(nmlr.best_params(state), nmlr.best_model_state(state), heldout)


if __name__ == "__main__":
    for state in (checks_in_the_step(), checks_in_your_loop()):
        print(nmlr.info(state), f"\nbest model: {best_loss(state):.5g}")
