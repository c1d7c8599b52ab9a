"""The ways of setting the rate that are compared."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import optax

import nmlr
from nmlr._spread import Corrections
from nmlr.rules.auto import designed
from nmlr.rules.auto_design import Design
from nmlr.rules.auto_pacing import Pace

CHECKS = 40  # Two for each of the paper's 20 passes.
HELDOUT_BATCH = 128

OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "sgd": optax.sgd,
    "momentum": functools.partial(optax.sgd, momentum=0.9),
    "adam": optax.adam,
    "adamw": functools.partial(optax.adamw, weight_decay=0.01),
    "adamw-1": functools.partial(optax.adamw, b2=0.98, weight_decay=1.0),
    "adamw-0.3": functools.partial(optax.adamw, b2=0.98, weight_decay=0.3),
    "sgd-decay": lambda rate: optax.chain(optax.add_decayed_weights(0.01), optax.sgd(rate)),
    "adamax": optax.adamax,
    "lion": optax.lion,
    "lamb": optax.lamb,
    "lars": optax.lars,
    "ademamix": optax.contrib.ademamix,
    "momentum-0.98": functools.partial(optax.sgd, momentum=0.98),
    "momentum-0.99": functools.partial(optax.sgd, momentum=0.99),
}


@dataclasses.dataclass(frozen=True)
class Method:
    """An optimizer, and what the training loop needs to know about it.

    Attributes:
      build: `(optimizer name, rate, steps, **nmlr options) -> transformation`; `rate` is traced.
      in_step: Whether it is an nmlr controller, which evaluates inside the step.
      candidate: `(model, state) -> ` the model to offer for checkpoint selection.
      observe: `(state, held-out loss) -> state`, called at each checkpoint.
      budget: Its share of the workload's steps.
      stops: Whether the run ends early, once its controller is done.
      watches: The split that its checks read.
      drawn: If given, its checks read only so many held-out examples, and they choose its result.
      redraws: Whether it draws those anew for each check.
      untuned: Whether it ignores the rate, and so runs once for each seed.
      centre: The middle of its grid of rates, as a power of ten, if not the workload's.
    """

    build: Callable[..., optax.GradientTransformation]
    in_step: bool = False
    candidate: Callable[[Any, Any], Any] = lambda model, state: model
    observe: Callable[[Any, jax.Array], Any] = lambda state, value: state
    budget: float = 1.0
    stops: bool = False
    watches: str = "heldout"
    drawn: int | None = None
    redraws: bool = False
    untuned: bool = False
    centre: float | None = None


def controlled(factory: Callable[..., Any], checks: int = CHECKS, **settings: Any) -> Method:
    def build(optimizer: str, rate: Any, steps: int, **options: Any) -> Any:
        every = max(1, steps // checks)
        return factory(OPTIMIZERS[optimizer](rate), every=every, **settings, **options)

    return Method(build, in_step=True)


def auto(factory: Callable[..., Any], budgeted: bool = True) -> Method:
    def build(optimizer: str, rate: Any, steps: int, **options: Any) -> Any:
        total_steps = steps if budgeted else None
        return factory(OPTIMIZERS[optimizer](rate), total_steps=total_steps, **options)

    def best(model: Any, state: Any) -> Any:
        return nmlr.best_params(state), model[1] and nmlr.best_model_state(state)

    return Method(build, in_step=True, candidate=best)


def scheduled(shape: Callable[[Any, int], Any]) -> Method:
    return Method(
        lambda optimizer, rate, steps: OPTIMIZERS[optimizer](lambda step: rate * shape(step, steps))
    )


def _warmup_steps(steps: int) -> int:
    return max(1, steps // 20)


def warmup_cosine(step: Any, steps: int) -> Any:
    return optax.warmup_cosine_decay_schedule(0.0, 1.0, _warmup_steps(steps), steps)(step)


def reduce_on_plateau(factor: float) -> Method:
    """optax's own. It counts every `update` as an evaluation, so it is called at checks only."""
    plateau = optax.contrib.reduce_on_plateau(factor, patience=3)

    def build(optimizer: str, rate: Any, steps: int) -> optax.GradientTransformation:
        def scale(updates: Any, state: Any, params: Any = None) -> Any:
            return optax.tree.scale(state.scale, updates), state

        return optax.chain(
            OPTIMIZERS[optimizer](rate), optax.GradientTransformation(plateau.init, scale)
        )

    return Method(
        build, observe=lambda state, value: (state[0], plateau.update({}, state[1], value=value)[1])
    )


def _schedule_free(optimizer: str, rate: Any, steps: int) -> optax.GradientTransformation:
    schedule = optax.warmup_constant_schedule(0.0, 1.0, _warmup_steps(steps))

    def warmed(step: Any) -> Any:
        return rate * schedule(step + 1)

    # Its interpolation stands in for momentum, so the base optimizers have none.
    base = {"adam": optax.adam(warmed, b1=0), "adamw": OPTIMIZERS["adamw"](warmed, b1=0)}
    return optax.contrib.schedule_free(base.get(optimizer, optax.sgd(warmed)), warmed)


def _prodigy(optimizer: str, rate: Any, steps: int) -> optax.GradientTransformation:
    # With the cosine decay that its authors recommend.
    return optax.contrib.prodigy(optax.cosine_decay_schedule(1.0, steps))


SCHEDULE_FREE = Method(
    _schedule_free,
    candidate=lambda model, state: (
        optax.contrib.schedule_free_eval_params(state, model[0]),
        model[1],
    ),
)


def _untuned_schedule_free(factory: Callable[..., optax.GradientTransformation]) -> Method:
    def build(optimizer: str, rate: Any, steps: int) -> optax.GradientTransformation:
        return factory(warmup_steps=_warmup_steps(steps))

    return dataclasses.replace(SCHEDULE_FREE, build=build, untuned=True)


ABLATIONS = {
    "auto-no-search": Design(search_until=0.0, pace=Pace(first_scale=1.0)),
    "auto-no-spread": Design(heed_spread=False),
    "auto-no-least-size": Design(corrections=Corrections(least_size=0.0)),
    "auto-no-matrices": Design(corrections=Corrections(heed_matrices=False)),
    "auto-no-sluggish": Design(corrections=Corrections(sluggish=0.0)),
    "auto-no-radial": Design(corrections=Corrections(straight=math.inf)),
    "auto-no-short-horizon": Design(straight_steps=0.0),
    "auto-no-breakout": Design(excuse_breakouts=False),
    "auto-no-undoing": Design(undo_straying=False),
    "auto-no-small-gains": Design(heed_small_gains=False),
    "auto-no-tracking": Design(track_until=0.0),
    "auto-no-caution": Design(pace=Pace(caution_within=0)),
    "auto-no-limit": Design(pace=Pace(limit=math.inf)),
    "auto-no-push": Design(pace=Pace(push=0.0)),
    "auto-no-early-push": Design(pace=Pace(prompt_warmup=800)),
    "auto-no-fade": Design(pace=Pace(fade_push=False)),
    "auto-no-long-average": Design(pace=Pace(long_average=False)),
    "auto-no-anneal": Design(pace=Pace(anneal_over=0.0)),
}
VARIANTS = {
    **ABLATIONS,
    "auto-pretrained": Design(corrections=Corrections(pretrained=True)),
    "auto-no-pretrained": Design(corrections=Corrections(pretrained=False)),
    "auto-no-normalised": Design(corrections=Corrections(heed_normalisation=False)),
    "auto-no-warm-up": Design(transformer_start=1.0),
    "auto-no-excuses": Design(excuse_setbacks=False),
    "auto-no-climb": Design(climb_until=0.0),
    "auto-no-restarts": Design(restart=False),
    "auto-no-jump": Design(jump=False),
    "auto-no-retreat": Design(retreat_from=1.0),
    "auto-no-slow": Design(
        slow_straight_steps=Design.straight_steps, pace=Pace(slow_push=Pace().push)
    ),
}

METHODS = {
    "auto": auto(nmlr.auto),
    "auto-open-ended": auto(nmlr.auto, budgeted=False),
    **{name: auto(functools.partial(designed, design)) for name, design in VARIANTS.items()},
    "nonmonotone": controlled(nmlr.nonmonotone),
    "newbob-kaldi": controlled(nmlr.newbob, CHECKS // 2, variant="kaldi"),
    "newbob-speechbrain": controlled(nmlr.newbob, CHECKS // 2, variant="speechbrain"),
    "plateau-0.5": reduce_on_plateau(0.5),
    "plateau-0.2": reduce_on_plateau(0.2),
    "constant": scheduled(lambda step, steps: 1.0),
    "cosine": scheduled(warmup_cosine),
    "keras-decay": scheduled(lambda step, steps: 1 / (1 + 9 * step / steps)),
    "schedule-free": SCHEDULE_FREE,
    "adagrad": Method(lambda optimizer, rate, steps: optax.adagrad(rate), centre=-0.5),
    "adadelta": Method(lambda optimizer, rate, steps: optax.adadelta(rate), centre=0.5),
    "schedule-free-adamw": _untuned_schedule_free(optax.contrib.schedule_free_adamw),
    "schedule-free-sgd": _untuned_schedule_free(optax.contrib.schedule_free_sgd),
    "prodigy": Method(_prodigy, untuned=True),
    "dog": Method(lambda *_: optax.contrib.dog(), untuned=True),
    **{f"J={j}": controlled(nmlr.nonmonotone, history=j) for j in (1, 3, 4, 6, 7)},
    "armijo": controlled(nmlr.nonmonotone, armijo=1e-4),
    "no-revert": controlled(nmlr.nonmonotone, revert=False),
    "training-chunk": dataclasses.replace(controlled(nmlr.nonmonotone), watches="train"),
}
METHODS["auto-until-done"] = dataclasses.replace(METHODS["auto-open-ended"], budget=3, stops=True)
METHODS["auto-one-batch"] = dataclasses.replace(METHODS["auto"], drawn=HELDOUT_BATCH)
METHODS["auto-new-batches"] = dataclasses.replace(METHODS["auto-one-batch"], redraws=True)
METHODS["auto-unpaired"] = dataclasses.replace(
    auto(functools.partial(designed, Design(pair=False))), drawn=HELDOUT_BATCH, redraws=True
)
for name in ("auto", "newbob-kaldi", "newbob-speechbrain", "cosine"):
    METHODS[f"{name}-half"] = dataclasses.replace(METHODS[name], budget=0.5)
