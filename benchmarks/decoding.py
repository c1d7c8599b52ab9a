"""Phone error rate after Viterbi decoding with a one-state-a-phone bigram HMM."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from rapidfuzz.distance import Levenshtein

# Neighbouring frames share most of their input, so their evidence is far from independent.
ACOUSTIC_SCALE = 0.5


class HMM(NamedTuple):
    log_priors: np.ndarray
    log_transitions: np.ndarray


def estimate(alignments: list[np.ndarray], classes: int) -> HMM:
    counts = np.full((classes, classes), 1 / classes, np.float32)
    for labels in alignments:
        np.add.at(counts, (labels[:-1], labels[1:]), 1)
    totals = counts.sum(1)
    return HMM(np.log(totals / totals.sum()), np.log(counts / totals[:, None]))


@jax.jit
def viterbi(hmm: HMM, log_posteriors: jax.Array, length: int) -> jax.Array:
    """The likeliest states for the first `length` frames; later frames are padding."""
    evidence = ACOUSTIC_SCALE * (log_posteriors - hmm.log_priors)

    def advance(scores: jax.Array, frame: jax.Array) -> tuple[jax.Array, jax.Array]:
        reached = (scores[:, None] + hmm.log_transitions).max(0) + evidence[frame]
        return jnp.where(frame < length, reached, scores), scores

    def retreat(state: jax.Array, frame: jax.Array) -> tuple[jax.Array, jax.Array]:
        source = (earlier[frame - 1] + jnp.asarray(hmm.log_transitions)[:, state]).argmax()
        return jnp.where(frame < length, source, state), state

    frames = jnp.arange(1, len(evidence))
    last, earlier = jax.lax.scan(advance, hmm.log_priors + evidence[0], frames)
    first, rest = jax.lax.scan(retreat, last.argmax(), frames, reverse=True)
    return jnp.append(first, rest)


def phone_error(
    hmm: HMM,
    log_posteriors: Callable[[np.ndarray], jax.Array],
    frames: np.ndarray,
    references: list[np.ndarray],
) -> float:
    """Edits per 100 reference phones. `frames` holds the utterances end to end."""
    lengths = [len(labels) for labels in references]
    edits = phones = 0
    for labels, inputs in zip(references, np.split(frames, np.cumsum(lengths)[:-1]), strict=True):
        # Padding to a power of two keeps compilations few.
        padded = np.pad(inputs, ((0, (1 << len(labels).bit_length()) - len(labels)), (0, 0)))
        path = np.asarray(viterbi(hmm, log_posteriors(padded), len(labels)))[: len(labels)]
        said, heard = (
            [state for state, _ in itertools.groupby(x.tolist())] for x in (labels, path)
        )
        edits += Levenshtein.distance(said, heard)
        phones += len(said)
    return 100 * edits / phones
