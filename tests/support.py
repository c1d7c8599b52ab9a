"""Small models and loops that the tests share."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import nmlr
from nmlr._reading import read
from nmlr._spread import Corrections


def _own_rule(inner, **options):
    def decide(seen, value, best, scale):
        worse = value > best
        action = jnp.where(worse, nmlr.REVERT, nmlr.KEEP)
        return seen + 1, action, jnp.where(worse, scale / 2, scale), False

    return nmlr.control(inner, nmlr.Rule(lambda baseline: jnp.int32(0), decide), **options)


def _auto(inner, every=None, **options):
    return nmlr.auto(inner, total_steps=STEPS, **options)


# For the few programs that run for longer than they compile.
optimised = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 1})
thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)
STEPS = 200
RULES = {
    "nonmonotone": nmlr.nonmonotone,
    "newbob": nmlr.newbob,
    "plateau": functools.partial(nmlr.plateau, factor=0.5, patience=1, revert=True),
    "own": _own_rule,
    "auto": _auto,
}
each_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
main_rules = pytest.mark.parametrize("rule", [nmlr.nonmonotone, _auto], ids=["nonmonotone", "auto"])


def cases_by_rule(usual, cases):
    """Each rule with each case; those that `usual` does not list for it are thorough."""
    return [
        (rule, case) if case in listed else thorough(rule, case)
        for rule, listed in usual.items()
        for case in cases
    ]


def at_full_rate(rule, inner, **options):
    """`rule`, with the first steps at the rate of `inner`; `auto` would start far below it."""
    return rule(optax.chain(inner, optax.scale(512)) if rule is _auto else inner, **options)


def unstable(rule, **options):
    """Momentum SGD at a rate that needs reverts."""
    return at_full_rate(rule, optax.sgd(8.0, momentum=0.5), every=4, **options)


def start(dtype=jnp.float32):
    return {"w": jnp.linspace(-1, 1, 8, dtype=dtype).reshape(4, 2), "b": jnp.ones(2, dtype)}


def data(seed=0):
    x = jax.random.normal(jax.random.key(seed), (16, 4), jnp.float32)
    return x, x @ jnp.arange(8, dtype=jnp.float32).reshape(4, 2) / 4


def loss(params, batch=None):
    x, y = data() if batch is None else batch
    w, b = (params[name].astype(jnp.float32) for name in "wb")
    return jnp.mean((x @ w + b[None] - y) ** 2)


def stepper(tx, **keywords):
    def step(params, state):
        updates, state = tx.update(jax.grad(loss)(params), state, params, **keywords)
        return optax.apply_updates(params, updates), state

    return step


def scan(step, params, state, steps=STEPS):
    return jax.lax.scan(lambda carry, _: (step(*carry), None), (params, state), length=steps)[0]


def train(tx, params=None, steps=STEPS, **keywords):
    params = start() if params is None else params
    return scan(stepper(tx, **keywords), params, tx.init(params), steps)


@optimised(static_argnames="pretrained")
def wander(params, seen_by_init=None, sizes=None, pretrained=None):
    """The info and the reading after a random walk, while the held-out value keeps falling."""
    tx = nmlr.auto(optax.sgd(1e-2), total_steps=2000, pretrained=pretrained)

    def step(carry, index):
        params, state = carry
        grads = optax.tree.random_like(jax.random.key(index), params)
        grads = grads if sizes is None else jax.tree.map(jnp.multiply, grads, sizes)
        updates, state = tx.update(grads, state, params, heldout_fn=lambda _: 1 / (index + 1.0))
        return (optax.apply_updates(params, updates), state), None

    state = tx.init(seen_by_init or params)
    params, state = jax.lax.scan(step, (params, state), jnp.arange(900))[0]
    return nmlr.info(state), read(state.average.mean_model[0], params, Corrections())


def letters(infos):
    """The decisions after the baseline."""
    return "".join("KCR"[int(info.decision)] for info in infos[1:])


class Feeder:
    """Gives a rule scripted held-out values, through `tx.check` or inside `update`."""

    def __init__(self, factory, path, dtype=jnp.float32, **options):
        self.params = jnp.zeros(2, dtype)
        if path == "check":
            self.tx = factory(optax.sgd(1.0), **options)
            self.step = jax.jit(self.tx.check)
        else:
            self.tx = factory(optax.sgd(1.0), every=1, heldout_fn=lambda _, v: v, **options)
            self.step = jax.jit(self._update)

    def _update(self, params, state, value):
        updates, state = self.tx.update(jnp.ones_like(params), state, params, heldout_data=value)
        return optax.apply_updates(params, updates), state

    def __call__(self, values):
        params, state, infos = self.params, self.tx.init(self.params), []
        for value in values:
            params, state = self.step(params, state, jnp.float32(value))
            infos.append(jax.device_get(nmlr.info(state)))
        return infos


both_paths = pytest.mark.parametrize("path", ["check", "update"])
