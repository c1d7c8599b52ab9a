"""Losses unlike cross-entropy: squared errors that fall by decades, and negative log-densities."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from benchmarks.workloads.base import (
    MLP,
    Batch,
    Setup,
    Workload,
    initializer,
    scored_by_loss,
    three_splits,
)
from benchmarks.workloads.vision import fashion


def regression(
    setup: Setup, module: nn.Module, x: np.ndarray, y: np.ndarray, optimizer: str
) -> Workload:
    y = ((y - y.mean()) / y.std()).astype(np.float32)
    splits = three_splits(x, y)

    def loss(params: Any, _: None, batch: Batch, key: Any) -> tuple[jax.Array, None]:
        return jnp.mean(
            (jnp.asarray(module.apply({"params": params}, batch[0]))[:, 0] - batch[1]) ** 2
        ), None

    return scored_by_loss(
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
    y: Any = np.tanh(x @ rng.normal(size=(8, 8)) / 8**0.5) @ rng.normal(size=8)
    return regression(setup, MLP((32, 32, 1), nn.tanh), x.astype(np.float32), y, "momentum")


def friedman(setup: Setup) -> Workload:
    """Friedman's first function, with a little noise."""
    from sklearn.datasets import make_friedman1

    x, y = make_friedman1(100_000, noise=0.03, random_state=0)
    return regression(setup, MLP((48, 48, 1), nn.gelu), (2 * x - 1).astype(np.float32), y, "adam")


def density(setup: Setup) -> Workload:
    """A mixture density network inverts a function that has up to three inverses."""
    rng = np.random.default_rng(0)
    y = rng.uniform(size=(100_000, 1)).astype(np.float32)
    x = 4 * (y + 0.3 * np.sin(2 * np.pi * y) + rng.normal(0, 0.005, y.shape)) - 2
    splits = three_splits(x.astype(np.float32), y)
    module = MLP((32, 32, 3 * 5), nn.tanh)

    def loss(params: Any, _: None, batch: Batch, key: Any) -> tuple[jax.Array, None]:
        outputs = jnp.asarray(module.apply({"params": params}, batch[0]))
        logits, means, log_sds = jnp.split(outputs, 3, axis=-1)
        fits = jax.scipy.stats.norm.logpdf(batch[1], means, jnp.exp(log_sds))
        return -nn.logsumexp(nn.log_softmax(logits) + fits, -1).mean(), None

    init, steps = initializer(module, splits[0][0][:1]), setup.pick(80, 10_000, 40_000)
    return scored_by_loss(
        splits, init, loss, optimizer="adam", batch_size=64, steps=steps, watched=1024
    )


def _flat_images(setup: Setup) -> list[Batch]:
    return [(x.reshape(len(x), -1),) for x, _ in fashion(setup, shrink=True)]


def autoencoder(setup: Setup) -> Workload:
    """Scored in nats an image, above the least that its grey pixels allow."""
    splits = _flat_images(setup)
    wide, narrow = setup.pick((8, 8), (48, 24), (512, 128))
    module = MLP((wide, narrow, 8, narrow, wide, splits[0][0].shape[1]), nn.elu)

    def loss(params: Any, _: None, batch: Batch, key: Any) -> tuple[jax.Array, None]:
        (x,) = batch
        entropy = jax.scipy.special.entr(x) + jax.scipy.special.entr(1 - x)
        fit = optax.sigmoid_binary_cross_entropy(module.apply({"params": params}, x), x)
        return (fit - entropy).sum(-1).mean(), None

    init, steps = initializer(module, splits[0][0][:1]), setup.pick(80, 5000, 40_000)
    return scored_by_loss(
        splits, init, loss, optimizer="sgd", batch_size=32, steps=steps, watched=512
    )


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
    splits = _flat_images(setup)
    module = VAE(setup.pick(8, 48, 512))

    def loss(params: Any, _: None, batch: Batch, key: Any) -> tuple[Any, None]:
        key = jax.random.key(0) if key is None else key
        return module.apply({"params": params}, batch[0], key), None

    init = initializer(module, splits[0][0][:1], jax.random.key(0))
    steps = setup.pick(80, 6400, 40_000)
    return scored_by_loss(
        splits, init, loss, optimizer="adam", batch_size=64, steps=steps, watched=512
    )


class Denoiser(nn.Module):
    width: int

    @nn.compact
    def __call__(self, noisy: jax.Array, angle: jax.Array) -> jax.Array:
        level = jnp.sin(angle * 2.0 ** jnp.arange(6))
        x = nn.Dense(self.width)(noisy) + MLP((self.width, self.width), nn.silu)(level)
        for _ in range(2):
            x += MLP((self.width, self.width), nn.silu)(nn.RMSNorm()(x))
        return nn.Dense(noisy.shape[1], kernel_init=nn.initializers.zeros)(x)


def diffusion(setup: Setup) -> Workload:
    """A network recovers images from a random share of noise; scored in squared error an image."""
    splits = _flat_images(setup)
    module = Denoiser(setup.pick(8, 64, 1024))

    def loss(params: Any, _: None, batch: Batch, key: Any) -> tuple[jax.Array, None]:
        x = 2 * batch[0] - 1
        angle_key, noise_key = jax.random.split(jax.random.key(0) if key is None else key)
        angle = jax.random.uniform(angle_key, (len(x), 1), maxval=jnp.pi / 2)
        noisy = jnp.cos(angle) * x + jnp.sin(angle) * jax.random.normal(noise_key, x.shape)
        return ((module.apply({"params": params}, noisy, angle) - x) ** 2).sum(-1).mean(), None

    init = initializer(module, splits[0][0][:1], jnp.zeros((1, 1)))
    steps = setup.pick(80, 3000, 40_000)
    return scored_by_loss(
        splits, init, loss, optimizer="adamw", batch_size=32, steps=steps, watched=384
    )


class Factors(nn.Module):
    entities: int
    rank: int

    @nn.compact
    def __call__(self, pairs: jax.Array, training: bool = False) -> jax.Array:
        rows, columns = (nn.Embed(self.entities, self.rank)(pairs[:, side]) for side in (0, 1))
        return (rows * columns).sum(-1, keepdims=True)


def factors(setup: Setup) -> Workload:
    """Completes a noisy matrix of low rank. Gradients are sparse, and the start is a saddle."""
    rng = np.random.default_rng(0)
    entities, rank = 500, 8
    pairs = np.stack(np.divmod(rng.permutation(entities**2)[:150_000], entities), 1)
    rows, columns = rng.normal(size=(2, entities, rank)) * 0.8 ** np.arange(rank)
    y = (rows[pairs[:, 0]] * columns[pairs[:, 1]]).sum(-1) + rng.normal(0, 0.2, len(pairs))
    return regression(setup, Factors(entities, rank), pairs.astype(np.int32), y, "momentum")


class Towers(nn.Module):
    width: int

    @nn.compact
    def __call__(self, groups: jax.Array) -> jax.Array:
        upper, lower = (
            nn.Dense(16)(nn.gelu(nn.Dense(self.width)(half))) for half in jnp.split(groups, 2, -1)
        )
        return upper @ lower.mT / 4


def two_towers(setup: Setup) -> Workload:
    """Matches the upper half of each image with its lower half, among those of eight images."""
    splits = [(x[: len(x) // 8 * 8].reshape(-1, 8, x.shape[1]),) for (x,) in _flat_images(setup)]
    module = Towers(setup.pick(8, 64, 512))

    def loss(params: Any, _: None, batch: Batch, key: Any) -> tuple[jax.Array, None]:
        scores = jnp.asarray(module.apply({"params": params}, batch[0]))
        return -jnp.diagonal(nn.log_softmax(scores), axis1=1, axis2=2).mean(), None

    init, steps = initializer(module, splits[0][0][:1]), setup.pick(80, 4000, 40_000)
    return scored_by_loss(
        splits, init, loss, optimizer="momentum", batch_size=16, steps=steps, watched=256
    )


def counts(setup: Setup) -> Workload:
    """Poisson regression, scored in deviance. The exponential link makes gradients heavy-tailed."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100_000, 12)).astype(np.float32)
    log_mean = 1.5 + np.tanh(x @ rng.normal(size=(12, 6)) / 2) @ rng.normal(size=6) / 1.5
    y = rng.poisson(np.exp(log_mean)).astype(np.float32)
    module = MLP((*setup.pick((8,), (64, 64), (512, 512)), 1), nn.silu)

    def loss(params: Any, _: None, batch: Batch, key: Any) -> tuple[jax.Array, None]:
        log_rate, seen = jnp.asarray(module.apply({"params": params}, batch[0]))[:, 0], batch[1]
        half = jnp.exp(log_rate) - seen * (1 + log_rate) + jax.scipy.special.xlogy(seen, seen)
        return 2 * half.mean(), None

    splits = three_splits(x, y)
    init, steps = initializer(module, x[:1]), setup.pick(80, 800, 40_000)
    return scored_by_loss(
        splits, init, loss, optimizer="momentum", batch_size=256, steps=steps, watched=1024
    )
