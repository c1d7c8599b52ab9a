"""Losses unlike cross-entropy: squared errors that fall by decades, and a negative ELBO."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from benchmarks.workloads.base import MLP, Batch, Setup, Workload, initializer
from benchmarks.workloads.vision import fashion


def _scored_by_loss(splits: list[Batch], init: Any, loss: Any, **settings: Any) -> Workload:
    train, heldout, test = splits
    return Workload(
        train, heldout, test, init, loss, lambda *arguments: loss(*arguments, None)[0], **settings
    )


def _regression(
    setup: Setup, module: MLP, x: np.ndarray, y: np.ndarray, optimizer: str
) -> Workload:
    x, y = x.astype(np.float32), ((y - y.mean()) / y.std()).astype(np.float32)
    splits: list[Batch] = [
        (x[s], y[s]) for s in (slice(16_384, None), slice(8192), slice(8192, 16_384))
    ]

    def loss(params: Any, _: None, batch: Batch, key: Any) -> tuple[jax.Array, None]:
        return jnp.mean(
            (jnp.asarray(module.apply({"params": params}, batch[0]))[:, 0] - batch[1]) ** 2
        ), None

    return _scored_by_loss(
        splits,
        initializer(module, x[:1]),
        loss,
        optimizer=optimizer,
        batch_size=128,
        steps=setup.pick(80, 8000, 40_000),
        watched=1024,
    )


def teacher(setup: Setup) -> Workload:
    """A student network copies a small random one, without noise."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100_000, 8))
    y = np.tanh(x @ rng.normal(size=(8, 8)) / 8**0.5) @ rng.normal(size=8)
    return _regression(setup, MLP((32, 32, 1), nn.tanh), x, y, "momentum")


def friedman(setup: Setup) -> Workload:
    """Friedman's first function, with a little noise."""
    from sklearn.datasets import make_friedman1

    x, y = make_friedman1(100_000, noise=0.03, random_state=0)
    return _regression(setup, MLP((48, 48, 1), nn.gelu), 2 * x - 1, y, "adam")


class VAE(nn.Module):
    hidden: int
    latents: int = 8

    @nn.compact
    def __call__(self, x: jax.Array, key: jax.Array) -> jax.Array:
        """The negative ELBO in nats an image; a Gaussian density makes it fall below zero."""
        mean, log_sd = jnp.split(MLP((self.hidden, 2 * self.latents))(x), 2, axis=-1)
        z = mean + jnp.exp(log_sd) * jax.random.normal(key, mean.shape)
        noise = jnp.exp(self.param("log_noise", nn.initializers.zeros, ()))
        fit = jax.scipy.stats.norm.logpdf(x, MLP((self.hidden, x.shape[1]))(z), noise).sum(-1)
        divergence = (mean**2 + jnp.exp(2 * log_sd) - 1 - 2 * log_sd).sum(-1) / 2
        return jnp.mean(divergence - fit)


def vae(setup: Setup) -> Workload:
    splits: list[Batch] = [(x.reshape(len(x), -1),) for x, _ in fashion(setup, shrink=True)]
    module = VAE(setup.pick(8, 48, 512))

    def loss(params: Any, _: None, batch: Batch, key: Any) -> tuple[Any, None]:
        key = jax.random.key(0) if key is None else key
        return module.apply({"params": params}, batch[0], key), None

    init = initializer(module, splits[0][0][:1], jax.random.key(0))
    steps = setup.pick(80, 6400, 40_000)
    return _scored_by_loss(
        splits, init, loss, optimizer="adam", batch_size=64, steps=steps, watched=512
    )
