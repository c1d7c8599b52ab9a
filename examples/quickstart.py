"""Plain JAX: a linear model, from a rate that is a thousand times too high."""

import jax
import jax.numpy as jnp
import optax

import nmlr

x = jax.random.normal(jax.random.key(0), (300, 8))
y = x @ jnp.arange(8.0) + 0.1 * jax.random.normal(jax.random.key(1), (300,))
train, heldout = (x[:200], y[:200]), (x[200:], y[200:])


def loss(params, batch):
    return jnp.mean((batch[0] @ params - batch[1]) ** 2)


tx = nmlr.auto(optax.sgd(300.0), total_steps=500, heldout_fn=loss)


@jax.jit
def train_step(params, state, batch, heldout):
    updates, state = tx.update(jax.grad(loss)(params, batch), state, params, heldout_data=heldout)
    return optax.apply_updates(params, updates), state


params = jnp.zeros(8)
state = tx.init(params)
for _ in range(500):
    params, state = train_step(params, state, train, heldout)
print(nmlr.info(state))
assert loss(nmlr.best_params(state), heldout) < 0.02  # The noise alone gives 0.01.
