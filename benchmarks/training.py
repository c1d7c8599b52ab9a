"""The one training loop."""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import nmlr
from benchmarks import machine
from benchmarks.methods import CHECKS, Method
from benchmarks.workloads.base import Batch, Model, Workload, batch_order, evaluated, sample


class _Evaluation:
    """A workload's data on the devices, and its compiled scores; shared by all methods."""

    def __init__(self, workload: Workload) -> None:
        mesh = Mesh(np.array(jax.devices()), "data")
        self.everywhere = NamedSharding(mesh, PartitionSpec())
        self.by_example = NamedSharding(mesh, PartitionSpec("data"))
        splits = {"train": workload.train, "heldout": workload.heldout, "test": workload.test}
        self.splits = jax.device_put(splits, self.everywhere)
        watched = {name: sample(splits[name], workload.watched) for name in ("train", "heldout")}
        self.watched = jax.device_put(watched, self.everywhere)
        checked = workload.checked or evaluated(workload.loss)
        self.loss = jax.jit(nmlr.batched(checked, 1024))
        self.error = jax.jit(nmlr.batched(workload.error, 1024))


_evaluation = functools.lru_cache(maxsize=1)(_Evaluation)
# One compilation for a model, not one for each shape in it.
_copy, _norm = jax.jit(functools.partial(jax.tree.map, jnp.copy)), jax.jit(optax.tree.norm)


class Trainer:
    """Compiles once; the rate and the seed are arguments."""

    def __init__(self, workload: Workload, method: Method) -> None:
        self.workload, self.method = workload, method
        self.steps = round(workload.steps * method.budget)
        self.evaluation = _evaluation(workload)
        everywhere = self.evaluation.everywhere
        # `auto` makes two at some checks.
        self.evaluations = jax.new_ref(jax.device_put(jnp.int32(0), everywhere))
        self.init = jax.jit(
            lambda model, rate: self._tx(model, rate).init(model[0]), out_shardings=everywhere
        )
        self.advance = jax.jit(self._advance, donate_argnums=0, out_shardings=everywhere)
        self.candidate = jax.jit(lambda *args: _copy(method.candidate(*args)))
        self.observe = jax.jit(method.observe, donate_argnums=0)

    def _tx(self, model: Model, rate: jax.Array) -> Any:
        options = {"model_state": model[1]} if self.method.in_step else {}
        return self.method.build(self.workload.optimizer, rate, self.steps, **options)

    def _advance(
        self, carry: Any, rate: Any, seed: Any, order: Any, train: Batch, watched: Batch, *span: Any
    ) -> Any:
        tx = self._tx(carry[0], rate)

        def step(index: jax.Array, carry: Any) -> Any:
            def heldout_fn(params: Any, statistics: Any = None) -> jax.Array:
                self.evaluations[...] += 1
                return self.evaluation.loss(params, statistics, self._read(watched, seed, index))

            (params, statistics), state = carry
            batch = tuple(array[order[index]] for array in train)
            batch = jax.lax.with_sharding_constraint(batch, self.evaluation.by_example)
            grads, statistics = self.workload.gradients((params, statistics), batch, seed, index)
            if self.method.in_step:
                updates, state = tx.update(
                    grads, state, params, heldout_fn=heldout_fn, model_state=statistics
                )
                statistics = statistics and nmlr.model_state(state)
            else:
                updates, state = tx.update(grads, state, params)
            return (optax.apply_updates(params, updates), statistics), state

        return jax.lax.fori_loop(span[0], span[1], step, carry)

    def _read(self, watched: Batch, seed: Any, step: jax.Array) -> Batch:
        """The examples for a check at this step."""
        if self.method.drawn is None:
            return watched
        # The complement keeps this stream apart from that of the gradients.
        key = jax.random.fold_in(jax.random.key(~seed), step if self.method.redraws else 0)
        chosen = jax.random.randint(key, (self.method.drawn,), 0, len(watched[0]))
        return tuple(array[chosen] for array in watched)

    def start(self, rate: float, seed: int) -> tuple[Any, tuple[Any, ...]]:
        """The carry and the inputs of `advance`, which go before the span of steps."""
        workload, evaluation = self.workload, self.evaluation
        order = batch_order(len(workload.train[0]), self.steps, workload.batch_size, seed)
        model = jax.device_put(workload.init(seed), evaluation.everywhere)
        inputs = (
            rate,
            seed,
            jax.device_put(order, evaluation.everywhere),
            evaluation.splits["train"],
            (evaluation.splits if self.method.drawn else evaluation.watched)[self.method.watches],
        )
        return (_copy(model), self.init(model, rate)), inputs

    def run(
        self,
        rate: float,
        seed: int,
        each_step: Callable[[Any], None] | None = None,
        progress: Callable[[int], Any] = lambda steps: None,
    ) -> dict[str, Any]:
        """Trains, and scores the checkpoint with the best held-out loss out of `CHECKS`.

        `each_step` is shown the optimizer state after every step, which slows the run.
        """
        workload, method, evaluation = self.workload, self.method, self.evaluation
        heldout = evaluation.watched["heldout"]
        carry, inputs = self.start(rate, seed)
        best, earlier = _copy(carry[0]), int(self.evaluations[...])

        # An empty span compiles everything before the clock starts.
        carry = self.advance(carry, *inputs, 0, 0)
        best_loss = float(evaluation.loss(*self.candidate(*carry), heldout))
        best_error = float(evaluation.error(*best, heldout))
        training_seconds = evaluation_seconds = 0.0
        curve, infos = [], []
        ends = [self.steps * checkpoint // CHECKS for checkpoint in range(CHECKS + 1)]
        for start, end in itertools.pairwise(ends):
            for span in itertools.pairwise(range(start, end + 1) if each_step else (start, end)):
                carry, seconds = _timed(self.advance, carry, *inputs, *span)
                training_seconds += seconds
                progress(span[1] - span[0])
                if each_step:
                    each_step(carry[1])
            model = self.candidate(*carry)
            loss, seconds = _timed(evaluation.loss, *model, heldout)
            evaluation_seconds += seconds
            carry = carry[0], self.observe(carry[1], loss)
            if float(loss) < best_loss or method.drawn:
                best, best_loss = model, float(loss)
                best_error = float(evaluation.error(*best, heldout))
            curve.append(best_error)
            if method.in_step:
                infos.append(jax.device_get(nmlr.info(carry[1])))
            if method.stops and infos[-1].done:
                break

        # A controller has paid for its evaluations inside the step.
        seconds = training_seconds + (0 if method.in_step else evaluation_seconds)
        evaluations = int(self.evaluations[...]) - earlier if method.in_step else CHECKS
        # The evaluations that were timed read all the watched examples.
        share = None if method.drawn else evaluations * evaluation_seconds / len(curve) / seconds
        return {
            "rate": rate,
            "seed": seed,
            "steps": end,
            "heldout": float(evaluation.error(*best, evaluation.splits["heldout"])),
            "test": float(evaluation.error(*best, evaluation.splits["test"])),
            **workload.more_scores(best),
            "diverged": not np.isfinite(float(_norm(carry[0][0]))),
            "seconds": seconds,
            "evaluation_share": share,
            "curve": curve[1::2],
            "scales": [float(info.scale) for info in infos[1::2]],
        }


def _timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    # On one pinned core, CPU time is the wall time less what other programs took.
    pinned = jax.default_backend() == "cpu" and machine.cores() == 1
    clock = time.process_time if pinned else time.perf_counter
    start = clock()
    result = jax.block_until_ready(function(*arguments))
    return result, clock() - start
