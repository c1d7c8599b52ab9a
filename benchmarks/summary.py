"""Figures from the raw records. Whatever is chosen is chosen on held-out data."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import records
from benchmarks.data import DataError

_FIELDS = ("rate", "seed", "steps", "heldout", "test", "seconds", "curve")


def load(folder: Path) -> dict[str, dict[str, pd.DataFrame]]:
    """Runs by workload and method."""
    results: dict[str, dict[str, pd.DataFrame]] = {}
    for path in sorted(folder.glob("*/*.jsonl")):
        runs = pd.DataFrame(records.read(path))
        if missing := [field for field in _FIELDS if field not in runs or runs[field].isna().any()]:
            raise DataError(
                f"Each line of {path} must be a run's record, got one without {missing}."
            )
        results.setdefault(path.parent.name, {})[path.stem] = runs
    if not results:
        raise DataError(f"{folder} must hold the WORKLOAD/METHOD.jsonl files of a sweep, got none.")
    return results


def at(runs: pd.DataFrame, rate: float) -> pd.DataFrame:
    return runs[runs.rate == rate].sort_values("seed")


def tuned(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs at the rate with the best held-out error."""
    return at(runs, runs.groupby("rate").heldout.mean().idxmin())


def worst(runs: pd.DataFrame) -> pd.DataFrame:
    return at(runs, runs.groupby("rate").test.mean().idxmax())


def median(runs: pd.DataFrame) -> pd.DataFrame:
    by_rate = runs.groupby("rate").test.mean().sort_values()
    return at(runs, by_rate.index[len(by_rate) // 2])


def at_grid_edge(runs: pd.DataFrame) -> bool:
    return runs.rate.nunique() > 1 and tuned(runs).rate.iloc[0] in (
        runs.rate.min(),
        runs.rate.max(),
    )


def best_of(methods: dict[str, pd.DataFrame], names: Sequence[str]) -> str:
    return min(
        (name for name in names if name in methods),
        key=lambda name: tuned(methods[name]).heldout.mean(),
    )


def spread(runs: pd.DataFrame, column: str = "test") -> str:
    """The mean and standard deviation over seeds."""
    deviation = "" if len(runs) < 2 else f" ± {runs[column].std():.2g}"
    return f"{runs[column].mean():.4g}{deviation}"


def versus(ours: pd.DataFrame, theirs: pd.DataFrame, column: str = "test") -> str:
    """The relative difference; a win or a loss only beyond the spread of the paired differences."""
    differences = (ours.set_index("seed")[column] - theirs.set_index("seed")[column]).dropna()
    verdict = "tie"
    if abs(differences.mean()) > differences.std():
        verdict = "win" if differences.mean() < 0 else "loss"
    return f"{100 * differences.mean() / abs(theirs[column].mean()):+.1f}% {verdict}"


def time_to_target(runs: pd.DataFrame, target: pd.DataFrame) -> tuple[float, float]:
    """Median steps and seconds until the held-out error is that which `target` ends on."""
    goals = {run.seed: run.curve[-1] for run in target.itertuples()}
    costs = []
    for run in runs[runs.seed.isin(goals)].itertuples():
        reached = np.flatnonzero(np.array(run.curve) <= goals[run.seed])
        share = (reached[0] + 1) / len(run.curve) if len(reached) else math.inf
        costs.append((share * run.steps, share * run.seconds))
    steps, seconds = np.median(costs, axis=0)
    return steps, seconds
