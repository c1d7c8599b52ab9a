"""Runs the jobs that have no record yet, on all cores."""

import concurrent.futures
import multiprocessing
import os
from pathlib import Path
from typing import Any

from tqdm import tqdm

from benchmarks import machine, records, workloads
from benchmarks.experiments import Job
from benchmarks.methods import METHODS
from benchmarks.training import Trainer
from benchmarks.workloads.base import Setup

type Runs = list[tuple[float, int]]


def sweep(jobs: list[Job], setup: Setup, seeds: int, folder: Path, workers: int) -> None:
    records.claim(folder, {**setup._asdict(), "data": setup.data and str(setup.data.resolve())})
    missing: dict[tuple[str, str], Runs] = {}
    for job in jobs:
        planned = missing.setdefault((job.workload, job.method), [])
        done = [(run["rate"], run["seed"]) for run in _recorded(folder, job.workload, job.method)]
        planned += [run for run in job.runs(setup.size, seeds) if run not in done + planned]
    missing = {names: runs for names, runs in missing.items() if runs}

    context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.
    free_cores = context.SimpleQueue()
    for index in range(workers):
        free_cores.put(index if workers > 1 else None)
    with (
        concurrent.futures.ProcessPoolExecutor(workers, context, _start, (free_cores,)) as pool,
        tqdm(total=sum(map(len, missing.values())), unit="run") as bar,
    ):
        futures = [
            pool.submit(_run, *names, runs, setup, folder) for names, runs in missing.items()
        ]
        try:
            for future in concurrent.futures.as_completed(futures):
                bar.update(future.result())
        except BaseException:
            # To wait for the other jobs could take hours, and each finished run is recorded.
            pool.terminate_workers()
            raise


def _start(free_cores: Any) -> None:
    if (index := free_cores.get()) is not None:
        machine.pin(index)


def _path(folder: Path, workload: str, method: str) -> Path:
    return folder / workload / f"{method}.jsonl"


def _recorded(folder: Path, workload: str, method: str) -> list[dict[str, Any]]:
    path = _path(folder, workload, method)
    return records.read(path) if path.exists() else []


def _run(workload: str, method: str, runs: Runs, setup: Setup, folder: Path) -> int:
    trainer = Trainer(workloads.build(workload, setup), METHODS[method])
    recorded = _recorded(folder, workload, method)
    parent = multiprocessing.parent_process()
    for rate, seed in runs:
        recorded.append(trainer.run(rate, seed))
        if parent and not parent.is_alive():  # An orphan would race the resumed sweep.
            os._exit(1)
        records.write(_path(folder, workload, method), recorded)
    return len(runs)
