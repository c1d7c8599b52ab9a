"""Optimizer paths on a loss with two parameters: a line fitted to noisy points."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib import pyplot

import nmlr

STEPS, EVERY = 120, 4
START = (-2.0, -3.0)
PANELS = {"SGD": (optax.sgd, (0.005, 0.05, 0.6)), "RMSProp": (optax.rmsprop, (0.02, 0.2, 3.0))}


def draw(path: Path) -> None:
    x = 1 + 1.5 * jax.random.normal(jax.random.key(0), (STEPS + 8, 8))
    y = 2 * x + 1 + jax.random.normal(jax.random.key(1), x.shape)

    def loss(line: jax.Array, rows: Any = slice(STEPS, None)) -> jax.Array:
        return jnp.mean((line[0] * x[rows] + line[1] - y[rows]) ** 2)

    def trace(tx: Any) -> tuple[np.ndarray, np.ndarray]:
        def step(carry: Any, row: jax.Array) -> Any:
            line, state = carry
            updates, state = tx.update(jax.grad(loss)(line, row), state, line)
            decision: Any = nmlr.KEEP
            if isinstance(tx, nmlr.Controller):
                info = nmlr.info(state)
                decision = jnp.where(info.check_step == info.step, info.decision, nmlr.KEEP)
            return (line + updates, state), (line, decision)

        start = jnp.array(START)
        return jax.device_get(jax.lax.scan(step, (start, tx.init(start)), jnp.arange(STEPS))[1])

    grid = np.meshgrid(np.linspace(-3, 7, 80), np.linspace(-4, 6, 80))
    heights = jax.vmap(loss)(jnp.stack(grid, -1).reshape(-1, 2)).reshape(80, 80)
    figure, axes = pyplot.subplots(
        2, 3, figsize=(11, 7), sharex=True, sharey=True, layout="constrained"
    )
    for row, (name, (optimizer, rates)) in zip(axes, PANELS.items(), strict=True):
        for axis, rate in zip(row, rates, strict=True):
            axis.contour(*grid, np.log(heights), 12, colors="0.85")
            fixed, _ = trace(optimizer(rate))
            lines, decisions = trace(
                nmlr.nonmonotone(optimizer(rate), every=EVERY, heldout_fn=loss)
            )
            axis.plot(
                *np.where(abs(fixed) < 1e3, fixed, np.nan).T, c="0.5", lw=0.8, label="fixed rate"
            )
            axis.plot(*lines.T, c="C0", lw=1.2, label="nonmonotone")
            shown = np.clip(
                lines, (-2.9, -3.9), (6.9, 5.9)
            )  # A revert from outside sits on the edge.
            axis.plot(*shown[decisions == nmlr.CUT].T, "v", c="C1", label="cut")
            axis.plot(*shown[decisions == nmlr.REVERT].T, "X", c="C3", label="revert")
            axis.set(title=f"{name}, rate {rate}", xlim=(-3, 7), ylim=(-4, 6))
    axes[0, 0].legend()
    figure.supxlabel("slope")
    figure.supylabel("intercept")
    figure.savefig(path, dpi=90)
