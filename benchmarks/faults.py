"""Injects faults into a small regression, and counts the runs that survive them."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import nmlr

STEPS, EVERY, FAULT_STEP = 1200, 10, 25
DTYPES = ("float32", "bfloat16", "float16")
# Adam's default epsilon is zero in float16, and at lower rates its steps round away in bfloat16.
OPTIMIZERS: dict[str, Callable[[Any], optax.GradientTransformation]] = {
    "sgd": lambda boost: optax.sgd(0.05 * boost),
    "momentum": lambda boost: optax.sgd(0.01 * boost, momentum=0.9),
    "adam": lambda boost: optax.adam(0.1 * boost, eps=1e-3),
    "adamw": lambda boost: optax.adamw(0.1 * boost, eps=1e-3),
}


class Fault(NamedTuple):
    """One gradient element at `FAULT_STEP`, a span of NaN held-out values, a factor on the rate."""

    gradient: float = 0.0
    blind_from: int = 0
    blind_until: int = 0
    boost: float = 1.0


FAULTS = {
    "NaN gradient": Fault(gradient=float("nan")),
    "inf gradient": Fault(gradient=float("inf")),
    "1e25 gradient": Fault(gradient=1e25),
    "1e10 gradient": Fault(gradient=1e10),
    "NaN held-out value": Fault(blind_from=30, blind_until=45),
    "NaN baseline": Fault(blind_until=2),
    "rate 1000x too high": Fault(boost=1000.0),
}
GUARDS: dict[str, Callable[[optax.GradientTransformation], Any]] = {
    "bare optax": lambda inner: inner,
    "apply_if_finite": lambda inner: optax.apply_if_finite(inner, STEPS),
    "nonmonotone": functools.partial(nmlr.nonmonotone, every=EVERY),
    "auto": functools.partial(nmlr.auto, total_steps=STEPS),
}


class Outcome(NamedTuple):
    """Losses are shares of the initial one; `best` is `final` for an optimizer that keeps none."""

    stayed_finite: bool
    final: float
    best: float

    @property
    def survived(self) -> bool:
        return self.stayed_finite and self.final < 0.01 and self.best < 0.01


def outcomes(
    guard: Callable[..., Any], optimizer: str, dtype: str
) -> Iterator[tuple[str, Outcome]]:
    x = jax.random.normal(jax.random.key(0), (64, 4))
    y = x @ jnp.array([1.0, -2.0, 0.5, 3.0])

    def loss(w: jax.Array) -> jax.Array:
        return jnp.mean((x @ w.astype(jnp.float32) - y) ** 2) / jnp.mean(y**2) * 10

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train(params: jax.Array, state: Any, fault: Fault) -> Any:
        tx = optax.with_extra_args_support(guard(OPTIMIZERS[optimizer](fault.boost)))

        def step(carry: Any, index: jax.Array) -> Any:
            params, state = carry
            grads = jax.grad(loss)(params)
            grads = grads.at[3].add(jnp.where(index == FAULT_STEP, fault.gradient, 0).astype(dtype))
            blind = (fault.blind_from <= index) & (index < fault.blind_until)
            updates, state = tx.update(
                grads, state, params, heldout_fn=lambda w: jnp.where(blind, jnp.nan, loss(w))
            )
            params = optax.apply_updates(params, updates)
            return (params, state), jnp.isfinite(params).all()

        return jax.lax.scan(step, (params, state), jnp.arange(STEPS))

    tx = guard(OPTIMIZERS[optimizer](1.0))
    for name, fault in FAULTS.items():
        # In float32, 1e10 leaves Adam finite and merely slow: no loss or state shows a fault.
        if name == "1e10 gradient" and "adam" in optimizer:
            continue
        params = jnp.zeros(4, dtype)
        initial = float(loss(params))
        (params, state), finite = train(params, tx.init(params), fault)
        best = nmlr.best_params(state) if isinstance(tx, nmlr.Controller) else params
        yield (
            name,
            Outcome(bool(finite.all()), float(loss(params)) / initial, float(loss(best)) / initial),
        )


def table() -> list[dict[str, str]]:
    rows = {name: {"fault": name} for name in (*FAULTS, "all")}
    for column, guard in GUARDS.items():
        results = [
            result
            for optimizer, dtype in itertools.product(OPTIMIZERS, DTYPES)
            for result in outcomes(guard, optimizer, dtype)
        ]
        for name, row in rows.items():
            tried = [outcome.survived for fault, outcome in results if name in (fault, "all")]
            row[column] = f"{sum(tried)} of {len(tried)}"
    return list(rows.values())
