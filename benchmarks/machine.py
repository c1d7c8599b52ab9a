"""The cores that a benchmark runs on, and the description that goes beside its figures."""

import os
import platform

import jax
import optax


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def pin(index: int) -> None:
    """Confines this process to one core, where the system allows; call it before JAX starts."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[index % cores()]})


def describe() -> str:
    return (
        f"{jax.devices()[0].device_kind} ({platform.machine()}, {cores()} cores), "
        f"jax {jax.__version__}, optax {optax.__version__}"
    )
