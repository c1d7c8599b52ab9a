"""Benchmarks of nmlr against its peers."""

import argparse
import math
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import matplotlib
from tabulate import tabulate
from tqdm import tqdm

from benchmarks import (
    compare,
    cost,
    cost_checks,
    cost_workloads,
    faults,
    machine,
    report,
    surface,
    sweep,
)
from benchmarks.data import DataError
from benchmarks.experiments import EXPERIMENTS
from benchmarks.methods import METHODS
from benchmarks.workloads import MAIN, WORKLOADS, phones
from benchmarks.workloads.base import Setup

type Arguments = argparse.Namespace


def run_digits(args: Arguments) -> None:
    """Compare the rules on scikit-learn's digits, offline."""
    methods = ("newbob-kaldi", "nonmonotone", "auto")
    compare.compare("digits", Setup(), methods, (3.0, 0.003, 0.03, 0.3, 30.0), args.plot)


def run_phones(args: Arguments) -> None:
    """Train the paper's acoustic model with the nonmonotone rule and with NewBob."""
    setup = Setup(args.size, args.data, args.topology)
    compare.compare("phones-sigmoid", setup, ("nonmonotone", "newbob-kaldi"), args.rates, args.plot)


def run_sweep(args: Arguments) -> None:
    """Run the experiments, resuming from the records in --out."""
    jobs = [
        job
        for experiment in args.experiments
        for job in EXPERIMENTS[experiment]
        if job.workload in args.workloads and job.method in args.methods
    ]
    if not jobs:
        raise DataError("No experiment has these --workloads with these --methods.")
    # One process can use all devices; on one CPU device, a process for each core is faster.
    one_cpu = jax.default_backend() == "cpu" and jax.device_count() == 1
    workers = args.workers or (machine.cores() if one_cpu else 1)
    folder = args.out or Path("runs", args.size)
    sweep.sweep(jobs, Setup(args.size, args.data, args.topology), args.seeds, folder, workers)
    print(f"Next: python -m benchmarks report {folder}")


def run_report(args: Arguments) -> None:
    """Make tables and plots from a sweep's records."""
    print(f"Wrote {report.write(args.records, args.out or args.records)}")


def run_surface(args: Arguments) -> None:
    """Draw optimizer paths on a two-parameter loss."""
    surface.draw(args.plot)
    print(f"Plot: {args.plot}")


def run_faults(args: Arguments) -> None:
    """Count the injected faults that each optimizer survives."""
    print(tabulate(faults.table(), "keys", "github"))


def run_cost(args: Arguments) -> None:
    """Time steps and checks on the devices that JAX sees."""
    if args.with_tests:
        tests = Path(__file__).parents[1] / "tests" / "core"
        files = [tests / f"test_{name}.py" for name in ("devices", "contract", "revert")]
        subprocess.run([sys.executable, "-m", "pytest", *files], check=True)
    models = ("100k", "2M")
    tables: dict[str, Callable[[], list[dict[str, Any]]]] = {
        "checks": lambda: [
            row for model in models for row in cost_checks.one_check(model, args.rounds)
        ],
        "runs": lambda: [
            row
            for model in models
            for row in cost_checks.whole_runs(model, max(2, args.rounds // 8))
        ],
        "memory": cost_checks.state_bytes,
        "workloads": lambda: [cost_workloads.measure(name, args.rounds) for name in MAIN],
    }
    text = ""
    for suite in args.suites:
        cases = tqdm(cost.SUITES.get(suite, []), suite, leave=False, disable=None)
        rows = (
            tables[suite]()
            if suite in tables
            else [row for case in cases for row in cost.measure(case, args.rounds)]
        )
        table = tabulate(rows, "keys", "github", disable_numparse=True)
        section = f"## {suite}\n\n{machine.describe()}\n\n{table}\n\n"
        print(section, end="", flush=True)
        text += section
        if args.out:
            args.out.write_text(text.rstrip() + "\n")


def above(limit: float, kind: Callable[[str], Any] = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not limit < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above {limit}, got {text}")
        return kind(text)

    return number


def output(text: str) -> Path:
    if not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"must be in a folder that exists, got {text}")
    return Path(text)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    commands = top.add_subparsers(required=True)

    def command(run: Callable[[Arguments], None]) -> Callable[..., Any]:
        sub = commands.add_parser(
            run.__name__.removeprefix("run_"), help=run.__doc__, description=run.__doc__
        )
        sub.set_defaults(run=run)
        return sub.add_argument

    def many(
        add: Callable[..., Any], name: str, choices: Sequence[str], default: Any = None
    ) -> None:
        add(
            name,
            nargs="+",
            choices=choices,
            default=default or choices,
            metavar="NAME",
            help="%(choices)s",
        )

    command(run_digits)("--plot", type=output, default=Path("digits.png"))
    add_phones, add_sweep = command(run_phones), command(run_sweep)
    for add in (add_phones, add_sweep):
        add("--size", choices=("quick", "standard", "full"), default="standard")
        add("--data", type=Path, help="a folder with the data set, or an .npz file of speech")
        add("--topology", choices=phones.TOPOLOGIES, help="of the paper's acoustic model")
    add_phones("--rates", nargs="+", type=above(0, float), default=[1.0], help="starting rates")
    add_phones("--plot", type=output)
    many(add_sweep, "--experiments", list(EXPERIMENTS))
    many(add_sweep, "--workloads", list(WORKLOADS))
    many(add_sweep, "--methods", list(METHODS))
    add_sweep("--seeds", type=above(0), default=3)
    add_sweep("--workers", type=above(0), help="default: one for each core")
    add_sweep("--out", type=Path, help="default: runs/SIZE")
    add = command(run_report)
    add("records", type=Path)
    add("--out", type=Path, help="default: beside the records")
    command(run_surface)("--plot", type=output, default=Path("surface.png"))
    command(run_faults)
    add = command(run_cost)
    suites = [*cost.SUITES, "checks", "runs", "memory", "workloads"]
    # "batches" takes hours on a CPU, and "workloads" fetches data sets.
    usual = [suite for suite in suites if suite not in ("quick", "batches", "workloads")]
    many(add, "--suites", suites, default=usual)
    add("--with-tests", action="store_true", help="first run the tests that use devices")
    add("--rounds", type=above(1), default=40)
    add("--out", type=output, help="a Markdown file for the tables")
    return top


def main(argv: Sequence[str] | None = None) -> None:
    args = parser().parse_args(argv)
    matplotlib.use("agg")
    try:
        args.run(args)
    except DataError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
