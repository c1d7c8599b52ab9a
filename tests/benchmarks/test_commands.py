"""The command line, at the quick size."""

import dataclasses
import math
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import nmlr
from benchmarks import cost_workloads, records, report, summary, workloads
from benchmarks.__main__ import main
from benchmarks.methods import METHODS, OPTIMIZERS
from benchmarks.training import Trainer
from benchmarks.workloads.base import sample
from tests.support import thorough

RESULTS = Path(__file__).parents[2] / "benchmarks" / "results"
# The usual run traces a step of these workloads, and the thorough one trains them with this method.
ONLY_TRACED = {
    name: method
    for method, names in {
        "constant": (
            *("residual", "post-norm", "speech-encoder", "resnet", "lstm", "deep"),
            *("density", "fine-tuning", "tower"),
        ),
        "cosine": (
            *("mixer", "bert-fresh", "dino", "gpt2", "two-towers", "n-grams", "noisy-tanh"),
            *("teacher-300", "counts", "transformer", "lora-t5", "sine-short", "clicks"),
        ),
        "schedule-free-sgd": ("continued",),
        "newbob-kaldi": ("autoencoder",),
    }.items()
    for name in names
}


def run(*arguments):
    main([str(argument) for argument in arguments])


@pytest.mark.thorough
def test_digits(tmp_path):
    # In a process of its own, since batches split over the tests' four devices are far slower.
    command = [sys.executable, "-m", "benchmarks", "digits", "--plot", tmp_path / "digits.png"]
    out = subprocess.check_output(command, cwd=RESULTS.parents[1], text=True)
    rows = [line.split() for line in out.splitlines()[-6:-1]]
    assert [row[0] for row in rows] == ["0.003", "0.03", "0.3", "3", "30"]
    assert all(float(row[-1]) < 8 for row in rows)
    assert (tmp_path / "digits.png").read_bytes().startswith(b"\x89PNG")


def test_phones(corpus, capsys):
    run("phones", "--size", "quick", "--data", corpus)
    out = capsys.readouterr().out
    assert "Test frame error" in out and "nonmonotone" in out and "newbob-kaldi" in out
    assert len([float(figure) for figure in out.splitlines()[-1].split()]) == 5


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("phones-relu", "schedule-free"),
        ("fashion-mlp", "plateau-0.5"),
        ("fashion-cnn", "auto"),
        ("teacher", "armijo"),
        ("friedman", "prodigy"),
        ("vae", "training-chunk"),
        ("300-steps", "schedule-free-adamw"),
        ("30000-steps", "adagrad"),
        ("selu-adamax-standardised", "keras-decay"),
        *(thorough(*case) for case in ONLY_TRACED.items()),
    ],
)
def test_each_workload_learns_and_a_new_rate_compiles_nothing(
    corpus, hub, monkeypatch, name, method
):
    if method != "auto":  # To split every model over the devices takes a third longer.
        monkeypatch.setattr(jax, "devices", lambda: jax.local_devices()[:1])
    workload = workloads.build(name, workloads.Setup("quick", corpus))
    # Splits of one shape share the compilation of their scores.
    size = min(len(workload.heldout[0]), len(workload.test[0]), 1024)
    splits = {split: sample(getattr(workload, split), size) for split in ("heldout", "test")}
    trainer = Trainer(dataclasses.replace(workload, **splits, watched=size), METHODS[method])
    first, second = (trainer.run(rate, 0) for rate in (0.03, 0.01))
    (untrained, _), _ = trainer.start(0.03, 0)
    assert first["test"] < trainer.evaluation.error(*untrained, trainer.evaluation.splits["test"])
    assert len(second["curve"]) == 20 and trainer.advance._cache_size() == 1


@pytest.mark.parametrize("name", workloads.HUMPS)
def test_a_task_to_memorise_holds_out_other_examples(name):
    workload = workloads.build(name, workloads.Setup("quick"))
    inputs = [
        row.tobytes() for x, _ in (workload.train, workload.heldout, workload.test) for row in x
    ]
    assert len(set(inputs)) == len(inputs)
    assert len(workload.heldout[0]) == len(workload.test[0]) > 50
    assert jax.eval_shape(lambda: workload.error(*workload.init(0), workload.test)).shape == ()


@pytest.mark.parametrize("name", [*workloads.LONG_MEMORY, "refit", *ONLY_TRACED])
def test_a_workload_fits_its_optimizer(corpus, hub, name):
    workload = workloads.build(name, workloads.Setup("quick", corpus))
    params, statistics = jax.eval_shape(lambda: workload.init(0))
    tx = OPTIMIZERS[workload.optimizer](0.1)

    def step(params, statistics):
        grads, _ = workload.gradients((params, statistics), sample(workload.train, 4), 0, 0)
        return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])

    assert jax.eval_shape(step, params, statistics) == params


def test_the_answers_of_the_sequence_tasks_follow_from_their_inputs():
    digits, answer = workloads.build("addition", workloads.Setup("quick")).test
    first, second, total = (
        part @ 10 ** np.arange(part.shape[1]) for part in (digits[:, :3], digits[:, 3:6], answer)
    )
    assert (first + second == total).all() and (digits[:, 6:] == answer[:, :-1]).all()
    tokens, value = workloads.build("recall", workloads.Setup("quick")).test
    assert (tokens[:, 1::2][tokens[:, :-1:2] == tokens[:, -1:]] == 12 + value[:, 0]).all()


@pytest.mark.parametrize("name", ["in-context", "few-shot"])
def test_a_prompt_hides_the_labels_that_it_asks_for(name):
    workload = workloads.build(name, workloads.Setup("quick"))
    prompts, answers = workload.test
    labels, asked = prompts[..., -2:], answers.shape[1]
    assert not labels[:, -asked:].any() and labels[:, :-asked].any((0, 1)).all()
    assert jax.eval_shape(lambda: workload.error(*workload.init(0), workload.test)).shape == ()


def test_a_resumed_workload_starts_from_trained_params_and_statistics(corpus):
    setup = workloads.Setup("quick", corpus)
    plain, resumed = (workloads.build(name, setup) for name in ("time-delay", "resumed-time-delay"))
    (fresh, _), (trained, statistics) = plain.init(0), resumed.init(0)
    batch, key = sample(plain.train, 64), jax.random.key(0)
    loss = jax.jit(lambda params: plain.loss(params, statistics, batch, key)[0])
    assert loss(trained) < 0.9 * loss(fresh) and statistics["BatchNorm_0"]["mean"].any()


def test_a_multiplier_changes_the_params_and_not_the_model(corpus):
    setup = workloads.Setup("quick", corpus)
    plain, scaled = (workloads.build(name, setup) for name in ("fashion-mlp", "multiplier"))
    models, batch = (plain.init(0), scaled.init(0)), sample(plain.train, 32)
    assert optax.tree.norm(models[0]) == pytest.approx(30 * float(optax.tree.norm(models[1])), 1e-4)
    assert scaled.loss(*models[1], batch, None)[0] == pytest.approx(
        float(plain.loss(*models[0], batch, None)[0]), 1e-4
    )


def test_a_sweep_resumes_and_reports(tmp_path):
    sweep = [
        "sweep",
        "--size",
        "quick",
        "--workloads",
        "teacher",
        "--methods",
        "cosine",
        "--out",
        tmp_path,
    ]
    run(*sweep, "--seeds", 2, "--workers", 1)
    path = tmp_path / "teacher" / "cosine.jsonl"
    whole = records.read(path)
    records.write(path, whole[:1])  # As after a kill.
    run(*sweep, "--seeds", 2, "--workers", 1)
    resumed = records.read(path)
    assert resumed[0] == whole[0] and len(whole) == 4
    assert [run["test"] for run in resumed] == [run["test"] for run in whole]

    run("report", tmp_path)
    assert "| cosine" in (tmp_path / "results.md").read_text("utf-8")
    with pytest.raises(SystemExit, match="another --out"):
        run(*sweep, "--size", "full")
    path.write_text(path.read_text()[:-20])
    with pytest.raises(SystemExit, match=r"cosine\.jsonl"):
        run("report", tmp_path)


def test_an_error_in_one_job_ends_the_others(tmp_path):
    jobs = ["--workloads", "fashion-mlp", "teacher", "--methods", "constant", "--seeds", 50]
    with pytest.raises(SystemExit, match="--data must be a folder"):
        run("sweep", *jobs, "--data", tmp_path / "none", "--workers", 2, "--out", tmp_path)
    assert sum(len(records.read(path)) for path in tmp_path.glob("*/*.jsonl")) < 9 * 50


def test_the_committed_tables_come_from_the_committed_records():
    expected = (RESULTS / "results.md").read_text("utf-8")
    assert report.markdown(summary.load(RESULTS / "standard")) == expected


def test_the_report_draws_both_plots(tmp_path):
    shutil.copytree(RESULTS / "standard" / "phones-sigmoid", tmp_path / "phones-sigmoid")
    run("report", tmp_path)
    for name in ("error-against-rate.png", "error-over-time.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")


def test_rates_are_chosen_on_heldout_and_a_miss_is_never():
    runs = pd.DataFrame(
        {"rate": [1, 1, 2, 2], "seed": [0, 1, 0, 1], "heldout": [1, 1, 2, 2], "test": [9, 7, 3, 3]}
    )
    runs = runs.assign(steps=100, seconds=4.0, curve=[[5, 2]] * 2 + [[2, 1]] * 2)
    low, high = summary.at(runs, 1), summary.at(runs, 2)
    assert summary.tuned(runs).test.tolist() == [9, 7]
    assert summary.versus(high, low) == "-62.5% win"
    assert summary.versus(low.assign(test=[10, 5]), low).endswith("tie")
    assert summary.time_to_target(high, low) == (50, 2)
    assert summary.time_to_target(low, high) == (math.inf, math.inf)


def test_the_timed_span_runs_from_one_check_up_to_the_next():
    trainer = Trainer(workloads.build("teacher", workloads.Setup("quick")), METHODS["auto"])
    first, last = cost_workloads.between_checks(trainer, 0.03)
    carry, inputs = trainer.start(0.03, 0)
    carry = trainer.advance(carry, *inputs, 0, last)
    assert last > first == nmlr.info(carry).check_step
    assert nmlr.info(trainer.advance(carry, *inputs, last, last + 1)).check_step == last + 1


def test_a_run_until_done_stops_early_and_records_its_steps():
    workload = dataclasses.replace(workloads.build("refit", workloads.Setup("quick")), steps=20_000)
    record = Trainer(workload, METHODS["auto-until-done"]).run(1e-3, 0)
    assert 4096 <= record["steps"] < 60_000 and len(record["curve"]) == record["steps"] // 3000


def test_checks_read_one_batch_or_new_ones_as_the_method_says():
    workload = workloads.build("teacher", workloads.Setup("quick"))
    for method, same in ("auto-one-batch", True), ("auto-new-batches", False):
        read = Trainer(workload, METHODS[method])._read
        first, later, other_seed = (read(workload.heldout, *x)[0] for x in ((0, 0), (0, 5), (1, 0)))
        assert len(first) == 128 and np.array_equal(first, later) == same
        assert not np.array_equal(first, other_seed)


def test_cost(tmp_path):
    run("cost", "--suites", "quick", "memory", "--rounds", 2, "--out", tmp_path / "cost.md")
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in (tmp_path / "cost.md").read_text().splitlines()
    ]
    assert ["params only", "4", "12"] in rows and ["nonmonotone", "4", "20"] in rows
    assert any(row[:1] == ["1k"] for row in rows)
