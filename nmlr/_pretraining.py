"""Tells pretrained matrices by their tails. Arrays have an entry for each leaf."""

import jax
import jax.numpy as jnp

from nmlr._spread import Motion

# On the spread: what pretrained weights know is lost at a far smaller one than suits fresh weights.
FACTOR = 8.0
_VOTER = 1024  # Fewer elements say too little about a matrix's tails.
LEAST_SIZE = 0.25  # Of the usual size. A smaller matrix may be an adapter that grows from zero.


def trained_matrices(motion: Motion, candidates: jax.Array) -> jax.Array:
    """Those with clearly heavier tails than a normal sample, if they are most, and two at least.

    Training gives matrices such tails, and the usual initialisers do not.
    """
    voters = candidates & (motion.counts >= _VOTER)
    squares = jnp.where(voters, jnp.maximum(motion.sizes, 1e-12), 1)
    counts = jnp.maximum(motion.counts, 1)
    kurtosis, standard_error = motion.fourths / squares * (counts / squares), jnp.sqrt(24 / counts)
    # An identity matrix with a little noise has a kurtosis of about its side.
    heavy = voters & (kurtosis > 3.05 + 5 * standard_error) & (kurtosis < jnp.sqrt(counts) / 4)
    votes = jnp.count_nonzero(heavy)
    return heavy & (votes >= 2) & (2 * votes > jnp.count_nonzero(voters))
