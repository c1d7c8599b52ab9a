"""Finds what kind of model is trained, and so which spread applies to it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nmlr import _kinds, _pretraining
from nmlr._spread import Corrections, Motion, Spread
from nmlr._state import ADAPTED, NORMALISED, PRETRAINED, TRANSFORMER, WARM, Ledger, flagged, has
from nmlr._trees import computed_once, select


class Reading(NamedTuple):
    spread: Spread
    if_normalised: Spread
    if_pretrained: Spread
    if_warm: Spread
    by_matrix: jax.Array  # The same for all kinds.
    has_unit_gains: jax.Array
    has_attention: jax.Array
    looks_adapted: jax.Array
    looks_trained: jax.Array
    looks_warm: jax.Array  # Trained, but small or only briefly.


@functools.partial(jax.jit, static_argnums=2)
def read(
    mean: optax.Params, params: optax.Params, corrections: Corrections, sampled: Any = True
) -> Reading:
    """The spread for each kind of model, and the signs of each kind."""
    motion = Motion(mean, params, sampled)
    shapes, moving, spread = motion.shapes, motion.gaps > 0, motion.spread(corrections)

    factor, smaller = _kinds.for_depth(shapes, moving)
    normalised = motion.spread(corrections._replace(least_size=smaller * corrections.least_size))
    gains = _kinds.unit_gains(motion.elements, motion.sizes, motion.fourths)

    voters = motion.is_matrix & (moving | ~motion.known)
    # Adapters are zero only until they move. From then, they must be most of what does.
    fresh_adapters = _kinds.has_fresh_adapters(shapes, motion.counts == 0, gains)
    adapted = jnp.where(motion.measured, _kinds.mostly_thin(shapes, voters), fresh_adapters)

    trained = _pretraining.trained_matrices(motion, voters)
    # In a pooled spread, one table of large weights would hide the ruin of all the others.
    typical = motion.typical(trained, _pretraining.LEAST_SIZE)
    warm = _pretraining.looks_warm(mean, motion, gains)
    # A new head bars `warm`, so under one even a small model's tails count.
    warm &= ~trained.any() | (motion.elements.sum() < _pretraining.LARGE)
    told, by_matrix = corrections.pretrained, motion.by_matrix(corrections)
    return Reading(
        spread=spread,
        if_normalised=normalised.times(factor),
        if_pretrained=spread.at_least(typical).times(_pretraining.FACTOR),
        if_warm=spread.at_least(by_matrix).times(_pretraining.WARM_FACTOR),
        by_matrix=by_matrix,
        has_unit_gains=gains.any() & corrections.heed_normalisation,
        has_attention=jnp.array(_kinds.names_attention(params)),
        looks_adapted=adapted & (told is not False),
        looks_trained=trained.any() if told is None else jnp.array(told),
        looks_warm=warm & (told is None),
    )


def applicable(reading: Reading, ledger: Ledger) -> tuple[Ledger, Spread]:
    """The spread for this kind of model, which the first check finds and the ledger keeps.

    Any model comes to look trained and to lose its unit gains. Later checks tell only whether the
    trained or adapted part is the one that moves.
    """
    votes = reading.has_unit_gains, reading.looks_adapted, reading.looks_trained, reading.looks_warm
    gains, adapted, trained, warm = (vote > 0.5 for vote in votes)
    found = flagged(ledger.flags, TRANSFORMER, gains & (reading.has_attention > 0.5))
    found = flagged(found, PRETRAINED, trained & ~warm)
    for flag, value in (NORMALISED, gains), (ADAPTED, adapted), (WARM, warm):
        found = flagged(found, flag, value)
    ledger = ledger._replace(flags=jnp.where(ledger.num_checks == 0, found, ledger.flags))
    spread = select(has(ledger, NORMALISED), reading.if_normalised, reading.spread)
    spread = select(has(ledger, WARM), reading.if_warm, spread)
    spread = select(has(ledger, PRETRAINED) & trained, reading.if_pretrained, spread)
    if_adapted = reading.spread.times(_kinds.ADAPTER_FACTOR)
    return computed_once((ledger, select(has(ledger, ADAPTED) & adapted, if_adapted, spread)))
