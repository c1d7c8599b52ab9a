"""Ways in for held-out data that is large, or that a framework would drop."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nmlr import _trees, _validate


def batched(loss_fn: Callable[..., Any], batch_size: int) -> Callable[..., jax.Array]:
    """Evaluates a held-out set of any size in the working memory of one batch.

    Args:
      loss_fn: `(params[, model_state], batch) -> ` the mean over the batch.
      batch_size: Examples in a batch. A smaller last batch is weighted by its size.

    Returns:
      A function like `loss_fn`, for data whose leaves have examples on the first axis.

    Example:
      >>> import nmlr, jax.numpy as jnp
      >>> heldout_fn = nmlr.batched(lambda w, x: jnp.mean(w * x), batch_size=2)
      >>> print(heldout_fn(2.0, jnp.arange(5.0)))
      4.0
    """
    _validate.integer("batch_size", batch_size, 1)

    def mean_loss(*arguments: Any) -> jax.Array:
        *model, data = arguments
        shapes = _trees.shapes(data)
        if not model or len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
            raise ValueError(
                "`heldout_data` must be arrays with the same, non-zero number of examples on the "
                f"first axis, got {f'shapes {shapes}' if model else None}."
            )
        size = shapes[0][0]

        def share(start: Any, length: int) -> jax.Array:
            batch = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, length), data)
            loss = loss_fn(*model, batch)
            return _validate.scalar("The result of `loss_fn`", loss, float) * (length / size)

        whole, rest = divmod(size, batch_size)
        total = share(size - rest, rest) if rest else 0.0
        if whole:
            starts = jnp.arange(whole) * batch_size
            total += jax.lax.map(lambda start: share(start, batch_size), starts).sum()
        return jnp.asarray(total)

    return mean_loss


def apply_gradients(train_state: Any, *, grads: optax.Updates, **keywords: Any) -> Any:
    """`train_state.apply_gradients(grads=grads)`, with `keywords` passed to `tx.update`.

    A Flax `TrainState` has no way of its own to pass `heldout_data` or `model_state` on.
    """
    tx = train_state.tx
    bound = optax.GradientTransformation(tx.init, functools.partial(tx.update, **keywords))
    return train_state.replace(tx=bound).apply_gradients(grads=grads).replace(tx=tx)
