"""Writes the tables and plots of a sweep."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import pyplot
from tabulate import tabulate

from benchmarks import summary, tables
from benchmarks.workloads import MAIN

_COLUMNS = 7
# Colour and line width.
STYLES = {
    "auto": ("C3", 2.6),
    "nonmonotone": ("C0", 2.0),
    "newbob-kaldi": ("C2", 1.1),
    "newbob-speechbrain": ("C8", 1.1),
    "plateau-0.5": ("C4", 1.1),
    "cosine": ("k", 1.1),
    "schedule-free": ("C1", 1.1),
}
PREAMBLE = """# Results

Written by `python -m benchmarks report`; docs/benchmarks.md gives the method. Figures are on the
test split, lower is better, as mean ± standard deviation over seeds. A difference is a win or a
loss only if it exceeds the standard deviation of the differences between paired seeds.
"""


def write(folder: Path, out: Path) -> Path:
    results = summary.load(folder)
    out.mkdir(parents=True, exist_ok=True)
    (out / "results.md").write_text(markdown(results), "utf-8")
    if main := _main(results):
        _error_against_rate(main).savefig(out / "error-against-rate.png", dpi=90)
    if {"nonmonotone", "newbob-kaldi"} <= set(main.get("phones-sigmoid", ())):
        _error_over_time(main["phones-sigmoid"]).savefig(out / "error-over-time.png", dpi=90)
    return out / "results.md"


def markdown(results: tables.Results) -> str:
    main = _main(results)
    sections: dict[str, Iterable[dict[str, Any]]] = {
        "auto against a tuning sweep": tables.auto_against_a_sweep(results),
        "Half the steps, against tuned NewBob with all of them": tables.half_the_steps(results),
        "auto against untuned optimizers": tables.untuned(results),
        "Ablation of auto: mean / worst over three rates": tables.ablation(results),
        "Without a budget: mean / worst over three rates": tables.open_ended(results),
        "Held-out batches: mean / worst over three rates": tables.heldout_batches(results),
        "In 300 steps: auto at its median / worst rate": tables.short_runs(results),
        "Brief runs": tables.one_kind(results, "brief"),
        "Small batches: nats": tables.one_kind(results, "noise"),
        "Published models: nats": tables.one_kind(results, "pretrained"),
        "Warm starts": tables.one_kind(results, "warm"),
        "Normalised networks": tables.one_kind(results, "normalised"),
        "Fresh transformers": tables.one_kind(results, "transformers"),
        "Held-out values with setbacks": tables.one_kind(results, "setbacks"),
        "Humps: nats": tables.one_kind(results, "humps"),
        "Matrices of unusual sizes": tables.one_kind(results, "scales"),
        "Much momentum": tables.one_kind(results, "momentum"),
        "Optimizers with a long memory": tables.one_kind(results, "memory"),
        "Near the optimum": tables.one_kind(results, "near"),
        "The paper: frame error, %": tables.paper(results, "test"),
        "The paper: phone error, %": tables.paper(results, "phone_error"),
        "The paper: variants of the rule, frame error, %": tables.paper_variants(results),
        "The study: error at the best / worst rate, %": tables.study(results),
        **{f"{name}: {MAIN[name].unit}": tables.one_workload(main[name]) for name in main},
    }
    text = PREAMBLE
    for title, rows in sections.items():
        if rows := list(rows):
            text += f"\n## {title}\n\n{tabulate(rows, 'keys', 'github', disable_numparse=True)}\n"
    return text


def _main(results: tables.Results) -> tables.Results:
    return {name: results[name] for name in MAIN if name in results}


def _error_against_rate(results: tables.Results) -> Any:
    rows = -(-len(results) // _COLUMNS)
    figure, axes = pyplot.subplots(
        rows,
        min(_COLUMNS, len(results)),
        figsize=(21, 0.6 + 3 * rows),
        squeeze=False,
        layout="constrained",
    )
    lines = {}
    for axis, (name, methods) in zip(axes.flat, results.items(), strict=False):
        means = []
        for method, (colour, width) in STYLES.items():
            if method in methods:
                errors = methods[method].groupby("rate").test
                (lines[method],) = axis.plot(errors.mean(), c=colour, lw=width, zorder=2 + width)
                axis.fill_between(
                    errors.min().index, errors.min(), errors.max(), color=colour, alpha=0.12, lw=0
                )
                means.extend(errors.mean())
        axis.set(title=name, xscale="log", xlabel="starting rate", ylabel=f"test {MAIN[name].unit}")
        best, worst = min(means, default=1), max(means, default=2)
        if MAIN[name].unit in ("squared error", "excess millinats"):
            axis.set(yscale="log", ylim=(best / 2, min(best * 1000, worst * 2)))
        else:
            span = min(0.5 * abs(best), 1.2 * (worst - best))
            axis.set(ylim=(best - 0.08 * span, best + span))
    for axis in axes.flat[len(results) :]:
        axis.remove()
    figure.legend(
        lines.values(), lines, loc="outside upper center", ncols=len(STYLES), frameon=False
    )
    return figure


def _error_over_time(methods: tables.Methods) -> Any:
    rates = sorted(set(methods["nonmonotone"].rate) & set(methods["newbob-kaldi"].rate))
    rates = rates[2:6] or rates
    figure, axes = pyplot.subplots(
        2,
        len(rates),
        figsize=(12, 5),
        sharex=True,
        sharey="row",
        squeeze=False,
        layout="constrained",
    )
    for (above, below), rate in zip(axes.T, rates, strict=True):
        for method in ("nonmonotone", "newbob-kaldi", "newbob-speechbrain"):
            if method in methods and len(runs := summary.at(methods[method], rate)):
                passes = np.arange(1, len(runs.curve.iloc[0]) + 1)
                above.plot(passes, np.mean(list(runs.curve), 0), c=STYLES[method][0], label=method)
                for scales in runs.scales:
                    below.step(
                        passes, rate * np.array(scales), c=STYLES[method][0], where="post", lw=1
                    )
        above.set(title=f"starting rate {rate:g}")
        below.set(yscale="log", xlabel="pass", xticks=(5, 10, 15, 20))
    axes[0, 0].set_ylabel("best held-out frame error, %")
    axes[1, 0].set_ylabel("rate (a line for each seed)")
    axes[0, 0].legend()
    return figure
