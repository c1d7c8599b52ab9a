"""Flax NNX with a stock nnx.Optimizer, BatchNorm and dropout, from a rate that is far too high."""

import optax
from flax import nnx
from sklearn.datasets import load_digits

import nmlr

x, y = load_digits(return_X_y=True)
train, heldout = (x[300:] / 16, y[300:]), (x[:300] / 16, y[:300])


def loss(model, batch):
    return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1]).mean()


def create(rule, **options):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(64, 32, rngs=rngs),
        nnx.BatchNorm(32, momentum=0.5, rngs=rngs),
        nnx.relu,
        nnx.Dropout(0.1, rngs=rngs),
        nnx.Linear(32, 10, rngs=rngs),
    )
    tx = rule(
        optax.sgd(100.0, momentum=0.9), model_state=nnx.state(model, nnx.BatchStat), **options
    )
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def evaluator(model):
    def heldout_fn(params, stats, batch):
        judged = nnx.clone(model)
        nnx.update(judged, params, stats)
        judged.eval()
        return loss(judged, batch)

    return heldout_fn


@nnx.jit
def train_step(model, optimizer, batch, heldout=None):
    grads = nnx.grad(loss)(model, batch)
    checks = {} if heldout is None else {"heldout_fn": evaluator(model), "heldout_data": heldout}
    optimizer.update(model, grads, model_state=nnx.state(model, nnx.BatchStat), **checks)
    nnx.update(model, nmlr.model_state(optimizer))  # The best statistics, after a revert.


def checks_in_the_step():
    model, optimizer = create(nmlr.nonmonotone, every=10)
    for _ in range(300):
        train_step(model, optimizer, train, heldout)
    return model, optimizer


def checks_in_your_loop():
    model, optimizer = create(nmlr.nonmonotone)
    for _ in range(30):
        params, stats = nnx.state(model, nnx.Param, nnx.BatchStat)
        value = evaluator(model)(params, stats, heldout)
        params, optimizer = optimizer.tx.check(params, optimizer, value)
        nnx.update(model, params, nmlr.model_state(optimizer))
        for _ in range(10):
            train_step(model, optimizer, train)
    return model, optimizer


def best_loss(state):
    model, optimizer = state
    return evaluator(model)(nmlr.best_params(optimizer), nmlr.best_model_state(optimizer), heldout)


if __name__ == "__main__":
    for state in (checks_in_the_step(), checks_in_your_loop()):
        print(nmlr.info(state), f"\nbest model: {best_loss(state):.5g}")
