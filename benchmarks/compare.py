"""A few methods on one workload, with a table and a plot at the end."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from matplotlib import pyplot
from tabulate import tabulate
from tqdm import tqdm

import nmlr
from benchmarks import workloads
from benchmarks.methods import METHODS
from benchmarks.training import Trainer
from benchmarks.workloads.base import Setup


def compare(
    name: str, setup: Setup, methods: Sequence[str], rates: Sequence[float], plot: Path | None
) -> None:
    """The plot shows the runs from the first of `rates`."""
    workload, unit = workloads.build(name, setup), workloads.WORKLOADS[name].unit
    rows = {rate: {"starting rate": rate} for rate in sorted(rates)}
    figure, axes = pyplot.subplots(
        2,
        len(methods),
        figsize=(4 * len(methods), 5.5),
        sharex=True,
        squeeze=False,
        layout="constrained",
    )
    for method, column in zip(methods, axes.T, strict=True):
        trainer = Trainer(workload, METHODS[method])
        with tqdm(total=trainer.steps * len(rates), desc=method, unit="step") as bar:
            for rate in rates:
                if plot is not None and rate == rates[0]:
                    record, infos = _watched_run(trainer, rate, bar)
                    nmlr.plot(infos, rate=rate, axes=column)
                    column[0].set_title(f"{method}, from rate {rate:g}")
                else:
                    record = trainer.run(rate, 0, progress=bar.update)
                rows[rate][method] = record["test"]
                if "phone_error" in record:
                    rows[rate][f"{method}\nphone error"] = record["phone_error"]
    print(f"\nTest {unit} ({name}, one seed)")
    print(tabulate(rows.values(), "keys", floatfmt=("g", *[".2f"] * 2 * len(methods))))
    if plot is not None:
        figure.savefig(plot, dpi=100)
        print(f"Plot: {plot}")


def _watched_run(
    trainer: Trainer, rate: float, bar: tqdm
) -> tuple[dict[str, Any], list[nmlr.Info]]:
    infos = []

    def watch(state: Any) -> None:
        infos.append(jax.device_get(nmlr.info(state)))

    return trainer.run(rate, 0, watch, bar.update), infos
