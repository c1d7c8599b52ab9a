"""Which methods run on which workloads, from which rates."""

from typing import NamedTuple

from benchmarks.methods import ABLATIONS, METHODS
from benchmarks.workloads import (
    ABLATED,
    BRIEF,
    HUMPS,
    LONG_MEMORY,
    MAIN,
    NEAR_OPTIMUM,
    NOISY,
    NORMALISED,
    PRETRAINED,
    SCALES,
    SETBACKS,
    SHORT,
    SLOW_MOMENTUM,
    STUDY,
    TRANSFORMERS,
    WARM_STARTS,
    WORKLOADS,
)

# First run after the design of `auto` was frozen; docs/auto.md has the particulars.
UNSEEN = (
    *("n-grams", "deep", "counts", "clicks", "continued"),
    *("gpt2", "speech-momentum", "deep-mixer", "tower"),
    *("image-layers", "speech-pre-norm", "text-layer", "few-shot"),
    *("speech-resnet", "tower-accuracy", "speech-f1"),
    *("permutations", "product", "sum-accuracy"),
    *("sine-volume", "speech-multiplier", "torch-gru"),
    *("lion-gru", "lion-diffusion", "momentum-0.98"),
    *("resumed-mixer", "resumed-tanh", "resumed-pairs", "resumed-lstm", "grainy"),
    *("noisy-tanh", "noisy-images", "noisy-pairs", "noisy-delay"),
    *("lamb-friedman", "lamb-diffusion", "ademamix-friedman", "ademamix-images"),
    *("resumed-counts", "resumed-factors"),
    *("vae-40", "counts-40", "gru-40", "time-delay-40", "fine-tuning-40"),
    *("friedman-120", "diffusion-120", "n-grams-120", "mixer-120", "continued-120"),
)
OPEN_ENDED_METHODS = ("auto-open-ended", "auto-until-done")
# For runs without a budget: the workloads that shaped their rule, and those run after its freeze.
OPEN_ENDED_DESIGN = (
    *("friedman", "factors", "two-towers", "density", "clicks"),
    *("accuracy", "f1", "sum", "difference", "parity", "refit"),
)
OPEN_ENDED_UNSEEN = (
    *("300-steps", "30000-steps", "diffusion", "time-delay", "noisy-images", "sine-volume"),
    *("speech-resnet", "rare-classes", "speech-f1", "permutations", "product"),
    *("fine-tuning", "continued", "resumed-counts"),
)
BATCH_METHODS = ("auto-one-batch", "auto-unpaired", "auto-new-batches")
# The same for checks that read a new held-out batch each time.
BATCH_DESIGN = (
    *("teacher", "friedman", "factors", "two-towers", "density", "clicks", "300-steps"),
    *("accuracy", "f1", "parity"),
)
BATCH_UNSEEN = (
    *("30000-steps", "n-grams", "counts", "diffusion", "autoencoder", "time-delay", "fine-tuning"),
    *("noisy-images", "sine-volume", "speech-resnet", "speech-f1", "product", "resumed-counts"),
)
NEWBOBS = ("newbob-kaldi", "newbob-speechbrain")
TUNED_PEERS = (*NEWBOBS, "plateau-0.5", "constant", "cosine", "schedule-free")
ADAPTIVE_PEERS = ("adagrad", "adadelta")
UNTUNED_PEERS = ("prodigy", "dog", "schedule-free-adamw", "schedule-free-sgd")
HALF_BUDGET = ("newbob-kaldi-half", "newbob-speechbrain-half", "cosine-half")
SHORT_PEERS = ("cosine", "schedule-free")
SHORT_AUTOS = (
    "auto",
    *(f"auto-no-{x}" for x in ("short-horizon", "caution", "limit", "early-push")),
)
PAPER_VARIANTS = ("J=1", "J=3", "J=4", "J=6", "J=7", "armijo", "no-revert", "training-chunk")
STUDY_METHODS = ("constant", "keras-decay", "plateau-0.2", "plateau-0.5", "nonmonotone")
# The paper's four rates span a decade, with the best one third.
PAPER_OFFSETS = (-1.0, -0.5, 0.0, 0.5)
GRID_OFFSETS = tuple(half / 2 for half in range(-4, 5))
DECADES = GRID_OFFSETS[::2]


class Job(NamedTuple):
    """One compilation, and the runs that share it."""

    workload: str
    method: str
    offsets: tuple[float, ...] = GRID_OFFSETS

    def runs(self, size: str, seeds: int) -> list[tuple[float, int]]:
        method = METHODS[self.method]
        centre = WORKLOADS[self.workload].centre if method.centre is None else method.centre
        offsets = (-1.0, 0.0) if size == "quick" else self.offsets
        rates = [1.0] if method.untuned else [float(f"{10 ** (centre + x):.3g}") for x in offsets]
        return [(rate, seed) for seed in range(seeds) for rate in rates]


def _few(blind: str, *offsets: float) -> dict[str, tuple[float, ...]]:
    """Fewer methods and rates than `MAIN` has. `blind` is `auto` without a detection."""
    peers = dict.fromkeys((*SHORT_PEERS, "prodigy", "schedule-free-adamw"), offsets)
    return {"auto": DECADES, blind: (0.0,), **peers}


def _beside_cosine(blind: str) -> dict[str, tuple[float, ...]]:
    return dict.fromkeys(("auto", blind), DECADES) | {"cosine": GRID_OFFSETS[1:-1]}


# For each kind of run that `auto` detects: the workloads, and the offsets for each method.
KINDS = {
    "pretrained": (PRETRAINED, _few("auto-no-pretrained", -1.0, -0.5, 0.0, 0.5)),
    "normalised": (NORMALISED, _few("auto-no-normalised", -1.5, -1.0, -0.5, 0.0, 0.5)),
    "transformers": (TRANSFORMERS, _beside_cosine("auto-no-warm-up")),
    "setbacks": (SETBACKS, _beside_cosine("auto-no-excuses")),
    "humps": (HUMPS, _beside_cosine("auto-no-climb")),
    "scales": (SCALES, _beside_cosine("auto-no-matrices")),
    "momentum": (SLOW_MOMENTUM, _beside_cosine("auto-no-slow")),
    "warm": (WARM_STARTS, _beside_cosine("auto-no-pretrained") | {"auto-pretrained": (0.0,)}),
    "noise": (
        NOISY,
        _beside_cosine("auto-no-fade")
        | {"auto-no-long-average": DECADES, "schedule-free": GRID_OFFSETS[1:-1]},
    ),
    "memory": (LONG_MEMORY, _beside_cosine("auto-no-restarts")),
    "near": (NEAR_OPTIMUM, _beside_cosine("auto-no-retreat")),
    "brief": (BRIEF, _beside_cosine("auto-no-jump") | dict.fromkeys(SHORT_PEERS, GRID_OFFSETS)),
}


def _beside_auto(workloads: tuple[str, ...], methods: tuple[str, ...]) -> list[Job]:
    offsets = dict.fromkeys(("auto", *methods), DECADES[::2]) | {"cosine": GRID_OFFSETS[1:-1]}
    return [Job(workload, *job) for workload in workloads for job in offsets.items()]


EXPERIMENTS = {
    "peers": [
        Job(workload, method)
        for workload, entry in MAIN.items()
        for method in ("nonmonotone", *TUNED_PEERS, *UNTUNED_PEERS, *HALF_BUDGET)
        + (ADAPTIVE_PEERS if workload in ("phones-sigmoid", "fashion-mlp") else ())
    ],
    "auto": [Job(workload, method) for workload in MAIN for method in ("auto", "auto-half")],
    "ablation": [
        Job(workload, method, (-2.0, 0.0, 2.0))
        for workload in (*ABLATED, "n-grams", "deep", "clicks")
        for method in ("auto", *ABLATIONS, "auto-open-ended")
    ],
    "open-ended": _beside_auto(OPEN_ENDED_DESIGN + OPEN_ENDED_UNSEEN, OPEN_ENDED_METHODS),
    "heldout-batches": _beside_auto(BATCH_DESIGN + BATCH_UNSEEN, BATCH_METHODS),
    "short": [Job(workload, method) for workload in SHORT for method in SHORT_PEERS + SHORT_AUTOS],
    **{
        kind: [Job(workload, *job) for workload in among for job in offsets.items()]
        for kind, (among, offsets) in KINDS.items()
    },
    "paper": [
        Job("phones-sigmoid", method, PAPER_OFFSETS)
        for method in (*NEWBOBS, "nonmonotone", *PAPER_VARIANTS)
    ],
    "study": [Job(workload, method) for workload in STUDY for method in STUDY_METHODS],
}
