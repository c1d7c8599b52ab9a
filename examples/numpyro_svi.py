"""NumPyro SVI, whose loss is negative here, from a rate that is far too high."""

import jax
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.infer import SVI, Trace_ELBO

import nmlr

readings = 1 + 0.05 * jax.random.normal(jax.random.key(0), (300,))
train, heldout = readings[:200], readings[200:]


def model(readings):
    mean = numpyro.sample("mean", dist.Normal(0, 10))
    noise = numpyro.param("noise", 1.0, constraint=dist.constraints.positive)
    with numpyro.plate("readings", len(readings)):
        numpyro.sample("reading", dist.Normal(mean, noise), obs=readings)


def guide(readings):
    spread = numpyro.param("spread", 0.1, constraint=dist.constraints.positive)
    numpyro.sample("mean", dist.Normal(numpyro.param("centre", 0.0), spread))


# The optimizer sees unconstrained params; `constrain_fn` exists once an SVI has been initialised.
template = SVI(model, guide, optax.identity(), Trace_ELBO())
template.init(jax.random.key(0), train)


@jax.jit
def heldout_loss(params):
    elbo = Trace_ELBO(num_particles=16)
    return elbo.loss(jax.random.key(1), template.constrain_fn(params), model, guide, heldout)


def checks_in_the_step():
    # SVI passes no keywords on, so the function and its data are given here.
    tx = nmlr.nonmonotone(optax.adam(10.0), every=30, heldout_fn=heldout_loss)
    svi = SVI(model, guide, tx, Trace_ELBO())
    return svi.run(jax.random.key(0), 900, train, progress_bar=False).state


def checks_in_your_loop():
    tx = nmlr.nonmonotone(optax.adam(10.0))
    svi = SVI(model, guide, tx, Trace_ELBO())
    state, update = svi.init(jax.random.key(0), train), jax.jit(svi.update)
    for _ in range(30):
        step, (params, opt_state) = state.optim_state
        state = state._replace(
            optim_state=(step, tx.check(params, opt_state, heldout_loss(params)))
        )
        for _ in range(30):
            state, _ = update(state, train)
    return state


def best_loss(state):
    return heldout_loss(nmlr.best_params(state))


if __name__ == "__main__":
    for state in (checks_in_the_step(), checks_in_your_loop()):
        print(nmlr.info(state), f"\nbest model: {best_loss(state):.5g}")
