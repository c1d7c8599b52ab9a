"""Errors that name the argument, what is allowed and what came."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp


def integer(name: str, value: Any, minimum: int, maximum: int = 2**31 - 1) -> None:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (whole and minimum <= value <= maximum):
        raise ValueError(f"`{name}` must be an integer from {minimum} to {maximum}, got {value!r}.")


def number(name: str, value: Any, *, below: float = math.inf, zero: bool = True) -> None:
    if isinstance(value, jax.core.Tracer):  # As under `optax.inject_hyperparams`.
        return
    real = isinstance(value, numbers.Real) or (isinstance(value, jax.Array) and value.ndim == 0)
    if not (real and (value >= 0 if zero else value > 0) and value < below):
        interval = f"{'[' if zero else '('}0, {below})"
        raise ValueError(f"`{name}` must be a number in {interval}, got {value!r}.")


def choice(name: str, value: Any, allowed: Collection[Any]) -> None:
    if value not in tuple(allowed):
        raise ValueError(f"`{name}` must be one of {list(allowed)}, got {value!r}.")


def scalar(name: str, value: Any, dtype: Any) -> jax.Array:
    """Returns `value` as a scalar of `dtype`."""
    shape = getattr(value, "shape", None)
    if not (isinstance(value, numbers.Real) or shape == ()):
        came = f"a {type(value).__name__}" if shape is None else f"shape {shape}"
        raise ValueError(f"{name} must be a scalar, got {came}.")
    return jnp.asarray(value).astype(dtype)
