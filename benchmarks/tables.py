"""The report's tables, as rows. Each gives none until the records that it needs exist."""

import math
from collections.abc import Container, Iterable, Iterator
from typing import Any

import pandas as pd

from benchmarks import experiments as plan
from benchmarks.methods import ABLATIONS
from benchmarks.summary import (
    at,
    at_grid_edge,
    best_of,
    median,
    spread,
    time_to_target,
    tuned,
    versus,
    worst,
)
from benchmarks.workloads import MAIN, SHORT, STUDY

type Methods = dict[str, pd.DataFrame]
type Results = dict[str, Methods]
type Rows = Iterator[dict[str, Any]]
PEERS = (*plan.TUNED_PEERS, *plan.ADAPTIVE_PEERS)


def _having(
    results: Results, *needed: str, among: Iterable[str] = MAIN
) -> Iterator[tuple[str, Methods]]:
    return ((name, results[name]) for name in among if set(needed) <= set(results.get(name, ())))


def _labelled(name: str, unseen: Container[str] = plan.UNSEEN) -> str:
    return name + (" (unseen)" if name in unseen else "")


def auto_against_a_sweep(results: Results) -> Rows:
    for name, methods in _having(results, "auto", "cosine"):
        auto, peer = methods["auto"], best_of(methods, PEERS)
        yield {
            "workload": _labelled(name),
            "best tuned peer": f"{peer}: {spread(tuned(methods[peer]))}",
            "auto, worst rate": spread(worst(auto)),
            "worst vs that peer": versus(worst(auto), tuned(methods[peer])),
            "median vs tuned cosine": versus(median(auto), tuned(methods["cosine"])),
            "evaluation time": f"{auto.evaluation_share.median():.1%}",
        }


def half_the_steps(results: Results) -> Rows:
    for name, methods in _having(results, "auto-half", *plan.NEWBOBS, *plan.HALF_BUDGET):
        newbob, half = tuned(methods[best_of(methods, plan.NEWBOBS)]), methods["auto-half"]
        yield {
            "workload": name,
            "tuned NewBob, all steps": spread(newbob),
            "auto, median rate": versus(median(half), newbob),
            "auto, worst rate": versus(worst(half), newbob),
            "tuned NewBob": versus(tuned(methods[best_of(methods, plan.HALF_BUDGET[:2])]), newbob),
            "tuned cosine": versus(tuned(methods["cosine-half"]), newbob),
        }


def untuned(results: Results) -> Rows:
    for name, methods in _having(results, "auto", *plan.UNTUNED_PEERS):
        auto = median(methods["auto"])
        yield {"workload": name, "auto, median rate": spread(auto)} | {
            f"vs {peer}": versus(auto, methods[peer]) for peer in plan.UNTUNED_PEERS
        }


def ablation(results: Results) -> Rows:
    variants = ("auto", *ABLATIONS, "auto-open-ended")
    complete = dict(_having(results, *variants))
    for variant in variants if complete else ():
        row = {"variant": variant}
        for name, methods in complete.items():
            row[name] = _mean_and_worst(methods, variant)
        yield row


def open_ended(results: Results) -> Rows:
    among = (*plan.OPEN_ENDED_DESIGN, *plan.OPEN_ENDED_UNSEEN)
    for name, methods in _having(results, "auto", "cosine", *plan.OPEN_ENDED_METHODS, among=among):
        budgets = methods["auto-until-done"].steps / methods["auto"].steps.iloc[0]
        yield {
            **_name_and_cosine(name, methods, plan.OPEN_ENDED_UNSEEN),
            "auto, with the budget": _mean_and_worst(methods, "auto"),
            "as many steps, without": _mean_and_worst(methods, "auto-open-ended"),
            "until done": _mean_and_worst(methods, "auto-until-done"),
            "its steps, in budgets": f"{budgets.min():.1f}-{budgets.max():.1f}",
        }


def heldout_batches(results: Results) -> Rows:
    among, shared = plan.BATCH_DESIGN + plan.BATCH_UNSEEN, plan.BATCH_METHODS[0]
    for name, methods in _having(results, "auto", "cosine", *plan.BATCH_METHODS, among=among):
        yield _name_and_cosine(name, methods, plan.BATCH_UNSEEN) | {
            each: _mean_and_worst(methods, each, shared) for each in ("auto", *plan.BATCH_METHODS)
        }


def _name_and_cosine(name: str, methods: Methods, unseen: Container[str]) -> dict[str, Any]:
    return {
        "workload": _labelled(name, unseen),
        "tuned cosine": f"{tuned(methods['cosine']).test.mean():.4g}",
    }


def _mean_and_worst(methods: Methods, name: str, rates_of: str = "auto-open-ended") -> str:
    """Over the three rates that all variants share."""
    runs = methods[name][methods[name].rate.isin(methods[rates_of].rate)]
    return f"{runs.test.mean():.4g} / {worst(runs).test.mean():.4g}"


def short_runs(results: Results) -> Rows:
    for name, methods in _having(results, *plan.SHORT_PEERS, *plan.SHORT_AUTOS, among=SHORT):
        peers = {f"tuned {peer}": spread(tuned(methods[peer])) for peer in plan.SHORT_PEERS}
        yield {"workload": name, **peers} | {
            auto: " / ".join(f"{pick(methods[auto]).test.mean():.4g}" for pick in (median, worst))
            for auto in plan.SHORT_AUTOS
        }


def one_kind(results: Results, kind: str) -> Rows:
    among, compared = plan.KINDS[kind]
    for name, methods in _having(results, *compared, among=among):
        auto = methods["auto"]
        for method in compared:
            runs, swept = methods[method], method in plan.SHORT_PEERS
            shown = tuned(runs) if swept else median(runs)
            rate = f"{shown.rate.iloc[0]:g}{' (edge)' * at_grid_edge(runs)}"
            yield {
                "workload": _labelled(name),
                "method": f"{method}, tuned to {rate}" if swept else method,
                "result": spread(shown),
                "worst run": f"{(shown if swept else runs).test.max():.4g}",
                "auto, median rate": "-" if runs is auto else versus(median(auto), shown),
                "auto, worst rate": versus(worst(auto), shown),
            }


def one_workload(methods: Methods) -> Rows:
    newbobs = [name for name in plan.NEWBOBS if name in methods]
    target = tuned(methods[best_of(methods, newbobs)]) if newbobs else None
    for name in ("auto", "nonmonotone", *PEERS, *plan.UNTUNED_PEERS):
        if name not in methods:
            continue
        runs, swept = methods[name], name not in plan.UNTUNED_PEERS
        best = tuned(runs)
        row = {
            "method": name,
            "best rate": f"{best.rate.iloc[0]:g}{' (edge)' * at_grid_edge(runs)}" if swept else "-",
            "at best rate": spread(best),
            "at worst rate": spread(worst(runs)) if swept else "-",
            "diverged": f"{runs.diverged.sum()} of {len(runs)}",
        }
        if target is not None:
            steps, seconds = time_to_target(best, target)
            row["vs NewBob"] = versus(best, target)
            row["steps to NewBob's error"] = "never" if math.isinf(steps) else f"{steps:.0f}"
            row["seconds"] = "never" if math.isinf(steps) else f"{seconds:.2f}"
        yield row


def _paper_rates(results: Results) -> list[float]:
    job = plan.EXPERIMENTS["paper"][0]
    ran = results.get(job.workload, {}).get("nonmonotone", pd.DataFrame({"rate": []})).rate
    return [rate for rate, _ in job.runs("standard", 1) if rate in set(ran)]


def paper(results: Results, column: str) -> Rows:
    methods = results.get("phones-sigmoid", {})
    for rate in _paper_rates(results):
        ours = at(methods["nonmonotone"], rate)
        row = {"starting rate": f"{rate:g}", "nonmonotone": spread(ours, column)}
        for name in (name for name in plan.NEWBOBS if name in methods):
            row[name] = spread(at(methods[name], rate), column)
            row[f"vs {name}"] = versus(ours, at(methods[name], rate), column)
        yield row


def paper_variants(results: Results) -> Rows:
    methods = results.get("phones-sigmoid", {})
    for name in ("nonmonotone", *plan.PAPER_VARIANTS):
        if name in methods:
            yield {"variant": name} | {
                f"rate {rate:g}": spread(at(methods[name], rate)) for rate in _paper_rates(results)
            }


def study(results: Results) -> Rows:
    def cell(runs: pd.DataFrame) -> str:
        edge = " (edge)" if at_grid_edge(runs) else ""
        return f"{spread(tuned(runs))}{edge} / {worst(runs).test.mean():.0f}"

    for name in (name for name in STUDY if name in results):
        ran = (method for method in plan.STUDY_METHODS if method in results[name])
        yield {"network": name} | {method: cell(results[name][method]) for method in ran}
