"""The models whose steps are timed, and the ways of running a step."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.workloads.base import MLP
from benchmarks.workloads.language import Transformer

WIDTHS = {
    "1k": (16, 32, 16),
    "100k": (128, 256, 256, 16),
    "2M": (512, 1024, 1024, 512),
    "ebn50": (360, *[1024] * 5, 512, 5000),
    "swb300": (540, *[2048] * 5, 256, 9300),
    "swb300 x 10": (540, *[6912] * 5, 864, 9300),
}
SCANNED_STEPS = 10
type Stepper = tuple[functools.partial[Any], tuple[Any, Any]]


def build(
    model: str, batch_size: int, dtype: str, mode: str
) -> tuple[Any, Callable[..., Any], Any]:
    """Params, `loss(params, batch)` and a random batch."""
    key = jax.random.key(0)
    if model == "transformer":  # 390 leaves.
        x = y = jax.random.randint(key, (batch_size, 32), 0, 96)
        params, forward = _linen(Transformer(64, 24), x)
    else:
        widths = WIDTHS[model.removesuffix(" equinox")]
        x = jax.random.normal(key, (batch_size, widths[0]), dtype)
        y = jax.random.randint(key, (batch_size,), 0, widths[-1])
        if model.endswith("equinox"):
            params, forward = _equinox(widths)
        elif mode == "nnx":
            params, forward = _nnx(widths)
        else:
            params, forward = _linen(MLP(widths[1:], nn.sigmoid), x)

    def loss(params: Any, batch: Any) -> jax.Array:
        logits = forward(params, batch[0]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    return optax.tree.cast(params, dtype), loss, (x, y)


def _linen(module: nn.Module, x: jax.Array) -> tuple[Any, Callable[..., Any]]:
    return module.init(jax.random.key(0), x), module.apply


def _equinox(widths: tuple[int, ...]) -> tuple[Any, Callable[..., Any]]:
    import equinox as eqx

    first, hidden, *_, last = widths
    mlp = eqx.nn.MLP(first, last, hidden, len(widths) - 2, jax.nn.sigmoid, key=jax.random.key(0))
    params, static = eqx.partition(mlp, eqx.is_array)
    return params, lambda params, x: jax.vmap(eqx.combine(params, static))(x)


def _nnx(widths: tuple[int, ...]) -> tuple[Any, Callable[..., Any]]:
    linears = [nnx.Linear(a, b, rngs=nnx.Rngs(0)) for a, b in itertools.pairwise(widths)]
    model = nnx.Sequential(*[part for linear in linears for part in (linear, nnx.sigmoid)][:-1])
    graph = nnx.graphdef(model)
    return model, lambda held, x: (
        held if isinstance(held, nnx.Module) else nnx.merge(graph, held)
    )(x)


def step_function(tx: Any, loss: Any, keywords: Any, axis: str | None = None) -> Callable[..., Any]:
    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any]:
        value, grads = jax.value_and_grad(loss)(params, batch)
        if axis is not None:
            value, grads = jax.lax.pmean((value, grads), axis)
        updates, state = tx.update(grads, state, params, **keywords(value, batch))
        return optax.apply_updates(params, updates), state

    return step


def _jit(
    tx: Any, params: Any, loss: Any, keywords: Any, batch: Any, donate: Any = (0, 1)
) -> Stepper:
    step = jax.jit(step_function(tx, loss, keywords), donate_argnums=donate)
    return functools.partial(step, batch=batch), (params, tx.init(params))


def _eager(tx: Any, params: Any, loss: Any, keywords: Any, batch: Any) -> Stepper:
    step = step_function(tx, jax.jit(loss), keywords)
    return functools.partial(step, batch=batch), (params, tx.init(params))


def _scan(tx: Any, params: Any, loss: Any, keywords: Any, batch: Any) -> Stepper:
    step = step_function(tx, loss, keywords)

    def steps(params: Any, state: Any, batch: Any) -> Any:
        return jax.lax.scan(
            lambda c, _: (step(*c, batch), None), (params, state), length=SCANNED_STEPS
        )[0]

    return functools.partial(jax.jit(steps, donate_argnums=(0, 1)), batch=batch), (
        params,
        tx.init(params),
    )


def _mapped(
    tx: Any, params: Any, loss: Any, keywords: Any, batch: Any, *, devices: bool
) -> Stepper:
    copies = jax.device_count() if devices else 2
    params, batch = jax.tree.map(lambda leaf: jnp.stack([leaf] * copies), (params, batch))
    step = step_function(tx, loss, keywords, "data" if devices else None)
    if devices:
        step, init = jax.pmap(step, "data", donate_argnums=(0, 1)), jax.pmap(tx.init)
        batch = jax.pmap(lambda batch: batch)(batch)
    else:
        step, init = jax.jit(jax.vmap(step), donate_argnums=(0, 1)), jax.vmap(tx.init)
    return functools.partial(step, batch=batch), (params, init(params))


def _sharded(tx: Any, params: Any, loss: Any, keywords: Any, batch: Any) -> Stepper:
    rows = NamedSharding(Mesh(np.array(jax.devices()), "data"), P("data"))
    return _jit(tx, jax.device_put(params, rows), loss, keywords, jax.device_put(batch, rows))


def _nnx_jit(tx: Any, model: Any, loss: Any, keywords: Any, batch: Any) -> Stepper:
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(model: Any, optimizer: Any, batch: Any) -> tuple[Any, Any]:
        value, grads = nnx.value_and_grad(loss)(model, batch)
        optimizer.update(model, grads, **keywords(value, batch))
        return model, optimizer

    return functools.partial(step, batch=batch), (model, nnx.Optimizer(model, tx, wrt=nnx.Param))


MODES: dict[str, Callable[..., Stepper]] = {
    "jit": _jit,
    "no donation": functools.partial(_jit, donate=()),
    "eager": _eager,
    "scan": _scan,
    "vmap": functools.partial(_mapped, devices=False),
    "pmap": functools.partial(_mapped, devices=True),
    "sharded": _sharded,
    "nnx": _nnx_jit,
}
