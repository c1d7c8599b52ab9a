"""A loss that is nearly all noise: a perfect model gains about 2% on the best constant."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from benchmarks.workloads.base import MLP, Batch, Setup, Workload, initializer

FIELDS, VALUES, PRIOR_LOGIT = 6, 40, -1.0


class Clicks(nn.Module):
    """Embeds each field, and starts close to the prior."""

    width: int

    @nn.compact
    def __call__(self, fields: jax.Array) -> jax.Array:
        embedded = nn.Embed(FIELDS * VALUES, 8)(fields + VALUES * jnp.arange(FIELDS))
        hidden = nn.relu(MLP((self.width, self.width))(embedded))
        return PRIOR_LOGIT + nn.Dense(1, kernel_init=nn.initializers.normal(0.01))(hidden)[:, 0]


def clicks(setup: Setup) -> Workload:
    """Trained and watched on the clicks; scored against the true probabilities, in millinats."""
    rng = np.random.default_rng(0)
    fields = rng.integers(0, VALUES, (setup.pick(60_000, 600_000, 6_000_000), FIELDS), np.int32)
    effects = rng.normal(size=(FIELDS, VALUES))[np.arange(FIELDS), fields]
    signal = effects.sum(1) + (effects[:, ::2] * effects[:, 1::2]).sum(1)
    logits = (PRIOR_LOGIT + 0.35 * (signal - signal.mean()) / signal.std()).astype(np.float32)
    clicked = (rng.logistic(size=len(logits)) < logits).astype(np.float32)
    module = Clicks(setup.pick(8, 64, 512))

    def predict(params: Any, batch: Batch) -> jax.Array:
        return jnp.asarray(module.apply({"params": params}, batch[0]))

    def loss(params: Any, _: None, batch: Batch, key: Any) -> tuple[jax.Array, None]:
        return optax.sigmoid_binary_cross_entropy(predict(params, batch), batch[1]).mean(), None

    def error(params: Any, _: None, batch: Batch) -> jax.Array:
        ours, least = (
            optax.sigmoid_binary_cross_entropy(guess, nn.sigmoid(batch[2]))
            for guess in (predict(params, batch), batch[2])
        )
        return 1000 * (ours - least).mean()

    parts = slice(32_768, None), slice(16_384), slice(16_384, 32_768)
    train, heldout, test = ((fields[part], clicked[part], logits[part]) for part in parts)
    init, steps = initializer(module, fields[:1]), setup.pick(80, 2000, 20_000)
    return Workload(train, heldout, test, init, loss, error, "adam", 256, steps, watched=4096)
