"""What a workload is, and the parts that several share."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import linen as nn

type Batch = tuple[Any, ...]
type Model = tuple[optax.Params, Any]  # Params, and BatchNorm statistics or None.

_PARTS = slice(16_384, None), slice(8192), slice(8192, 16_384)  # Train, held-out and test.


class Setup(NamedTuple):
    """What the command line says about a workload."""

    size: str = "standard"
    data: Path | None = None
    topology: str | None = None

    def pick(self, quick: Any, standard: Any, full: Any) -> Any:
        return {"quick": quick, "standard": standard, "full": full}[self.size]


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    """A model, its data and its budget.

    Attributes:
      init: `seed -> model`.
      loss: `(params, statistics, batch, key) -> (loss, statistics)`; `key` is None in evaluation.
      error: `(params, statistics, batch) -> ` the figure that is reported; lower is better.
      optimizer: The name of the inner optimizer.
      watched: How many held-out examples a check reads.
      checked: What checks and the choice of a checkpoint read, if not the loss; called as `error`.
      more_scores: `model -> ` further figures on the test split.
    """

    train: Batch
    heldout: Batch
    test: Batch
    init: Callable[[int], Model]
    loss: Callable[..., tuple[jax.Array, Any]]
    error: Callable[..., jax.Array]
    optimizer: str
    batch_size: int
    steps: int
    watched: int
    checked: Callable[..., jax.Array] | None = None
    more_scores: Callable[[Model], dict[str, float]] = lambda model: {}

    def gradients(self, model: Model, batch: Batch, seed: Any, step: Any) -> Model:
        """Those of one training step, and the statistics after it."""
        key = jax.random.fold_in(jax.random.key(seed), step)
        return jax.grad(self.loss, has_aux=True)(*model, batch, key)


def evaluated(loss: Callable[..., tuple[jax.Array, Any]]) -> Callable[..., jax.Array]:
    """A workload's `loss` in evaluation, to be called as its `error` is."""
    return lambda params, statistics, batch: loss(params, statistics, batch, None)[0]


def by_accuracy(workload: Workload) -> Workload:
    """Checks read the negated score, which is what `mode="max"` makes of it."""
    return dataclasses.replace(workload, checked=lambda *model: workload.error(*model) - 100)


class MLP(nn.Module):
    widths: Sequence[int]
    activation: Callable[[jax.Array], jax.Array] = nn.relu

    @nn.compact
    def __call__(self, x: jax.Array, training: bool = False) -> jax.Array:
        x = x.reshape(len(x), -1)
        for width in self.widths[:-1]:
            x = self.activation(nn.Dense(width)(x))
        return nn.Dense(self.widths[-1], name="output")(x)


def initializer(module: nn.Module, *inputs: Any) -> Callable[[int], Model]:
    @jax.jit
    def init(seed: int) -> Model:
        variables = module.init(jax.random.key(seed), *inputs)
        return variables["params"], variables.get("batch_stats")

    return init


def classifier(module: nn.Module, splits: Sequence[Batch], **settings: Any) -> Workload:
    """Cross-entropy training of `module` on (inputs, labels), with the error in percent."""

    def forward(params: Any, statistics: Any, x: jax.Array, training: bool) -> tuple[Any, Any]:
        variables = {"params": params, "batch_stats": statistics or {}}
        logits, changed = module.apply(variables, x, training, mutable="batch_stats")
        return logits, statistics and changed["batch_stats"]

    def loss(params: Any, statistics: Any, batch: Batch, key: Any) -> tuple[jax.Array, Any]:
        logits, statistics = forward(params, statistics, batch[0], key is not None)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), statistics

    def error(params: Any, statistics: Any, batch: Batch) -> jax.Array:
        return 100 * (forward(params, statistics, batch[0], False)[0].argmax(-1) != batch[1]).mean()

    train, heldout, test = splits
    init = initializer(module, train[0][:1])
    return Workload(train, heldout, test, init, loss, error, **settings)


def three_splits(*arrays: np.ndarray) -> list[Batch]:
    """Independent examples, as the three splits."""
    return [tuple(array[part] for array in arrays) for part in _PARTS]


def scored_by_loss(splits: list[Batch], init: Any, loss: Any, **settings: Any) -> Workload:
    train, heldout, test = splits
    return Workload(train, heldout, test, init, loss, evaluated(loss), **settings)


def sample(split: Batch, size: int | None) -> Batch:
    """Up to `size` examples, shuffled; always the same ones."""
    chosen = np.random.default_rng(0).permutation(len(split[0]))[:size]
    return tuple(array[chosen] for array in split)


def batch_order(examples: int, steps: int, batch_size: int, seed: int) -> np.ndarray:
    """Example indices for each step, reshuffled at every pass."""
    rng = np.random.default_rng(seed)
    passes = [rng.permutation(examples) for _ in range(-(-steps * batch_size // examples))]
    return np.concatenate(passes, dtype=np.int32)[: steps * batch_size].reshape(steps, batch_size)


def pretrained(stage: Workload, model: Model, tx: optax.GradientTransformation, seed: int) -> Model:
    """`model` after a workload's steps."""
    order = batch_order(len(stage.train[0]), stage.steps, stage.batch_size, seed)
    return _descend(stage, tx, model, stage.train, order, seed)


def start_after(stage: Workload, tx: optax.GradientTransformation) -> Callable[[int], Model]:
    """An `init` whose models have been through `stage`."""
    # Another seed, or the run would begin with the batches that the model began with.
    return functools.cache(lambda seed: pretrained(stage, stage.init(seed), tx, seed + 1000))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _descend(stage: Workload, tx: Any, model: Model, train: Batch, order: Any, seed: int) -> Model:
    def step(index: jax.Array, carry: Any) -> Any:
        (params, statistics), state = carry
        batch = tuple(array[order[index]] for array in train)
        grads, statistics = stage.gradients((params, statistics), batch, seed, index)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), statistics), state

    return jax.lax.fori_loop(0, stage.steps, step, (model, tx.init(model[0])))[0]
