"""The picture of a run."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nmlr._info import Info
from nmlr._rule import CUT, REVERT


def plot(
    infos: Info | Iterable[Info], *, rate: float | None = None, axes: Sequence[Any] | None = None
) -> Any:
    """Draws the held-out value and its reference above the rate, with cuts and reverts marked.

    Needs matplotlib: the `plot` extra.

    Args:
      infos: Results of `nmlr.info` from one run, taken at every step or at every check: a list,
        or one `Info` stacked by `lax.scan`.
      rate: The inner optimizer's rate, to show the learning rate and not the scale.
      axes: Two matplotlib axes to draw on. By default, a new figure.

    Returns:
      The matplotlib figure.
    """
    from matplotlib import pyplot

    if isinstance(infos, Info):
        infos = map(
            Info._make, zip(*jax.device_get(jax.tree.map(jnp.atleast_1d, infos)), strict=True)
        )
    rows = [row.as_dict() for row in infos]
    if not rows or isinstance(rows[0]["step"], list):
        came = "a batched state's" if rows else "none"
        raise ValueError(f"`infos` must be one or more infos of a single run, got {came}.")
    checks = list({row["checks"]: row for row in rows if row["checks"]}.values())
    if axes is None:
        _, axes = pyplot.subplots(2, sharex=True, figsize=(7, 5), layout="constrained")
    above, below = axes

    steps = [check["check_step"] for check in checks]
    above.plot(steps, [check["value"] for check in checks], ".-", label="held-out")
    above.plot(steps, [check["reference"] for check in checks], "--", c="gray", label="reference")
    # A blow-up would flatten the rest of the curve, so the axis spans the values that were kept.
    kept = [c["value"] for c in checks if c["decision"] != REVERT and math.isfinite(c["value"])]
    low, high = min(kept, default=0), max(kept, default=1)
    margin = 0.08 * (high - low or 1)
    low, high = low - margin, high + margin
    above.set(ylabel="held-out value", ylim=(low, high))

    unit = 1 if rate is None else rate
    below.step([row["step"] for row in rows], [unit * row["scale"] for row in rows], where="post")
    below.set(yscale="log", xlabel="step", ylabel="scale" if rate is None else "learning rate")

    for decision, label, marker, color in ((CUT, "cut", "v", "C1"), (REVERT, "revert", "X", "C3")):
        marked = [check for check in checks if check["decision"] == decision]
        at = [check["check_step"] for check in marked]
        values = [max(low, min(high, check["value"])) for check in marked]  # NaN goes on top.
        style = {"marker": marker, "color": color, "zorder": 3, "clip_on": False}
        above.scatter(at, values, label=label, **style)
        below.scatter(at, [unit * check["scale"] for check in marked], **style)
    above.legend()
    return above.figure
