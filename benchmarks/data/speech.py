"""Utterances as frames with a label each: from a Festvox voice or a user's `.npz` file."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import python_speech_features
from scipy.io import wavfile
from tqdm import tqdm

from benchmarks.data import DataError, debian, reading

FRAME_SECONDS = 0.01
WINDOW_SECONDS = 0.025
CONTEXT = 4
LONGEST_UNLABELLED_SECONDS = 0.25
MOST_CLASSES = 100_000


class Utterance(NamedTuple):
    features: np.ndarray
    labels: np.ndarray


@functools.cache
def load(source: Path | None) -> list[Utterance]:
    if source is not None and source.suffix.lower() == ".npz":
        utterances = _read_npz(source)
    else:
        utterances = _read_voice(debian.locate("festvox-ru", source))
    if len(utterances) < 3:
        raise DataError(f"{source} must hold at least 3 utterances, got {len(utterances)}.")
    frames = np.concatenate([features for features, _ in utterances])
    # One mean and variance for all, as the paper has for each speaker.
    mean, deviation = frames.mean(0), frames.std(0) + 1e-8
    return [Utterance((features - mean) / deviation, labels) for features, labels in utterances]


def split(utterances: list[Utterance]) -> list[list[Utterance]]:
    """Train, held-out and test utterances: 80, 10 and 10 in 100, always the same ones."""
    shuffled = [utterances[i] for i in np.random.default_rng(0).permutation(len(utterances))]
    tenth = max(1, len(shuffled) // 10)
    return [shuffled[2 * tenth :], shuffled[:tenth], shuffled[tenth : 2 * tenth]]


def spliced(utterances: list[Utterance], context: int = CONTEXT) -> tuple[np.ndarray, np.ndarray]:
    """Every frame with `context` neighbours on each side, and its label."""
    offsets = np.arange(-context, context + 1)
    windows = [
        features[np.clip(np.arange(len(features))[:, None] + offsets, 0, len(features) - 1)]
        for features, _ in utterances
    ]
    labels = np.concatenate([labels for _, labels in utterances]).astype(np.int32)
    return np.concatenate(windows, dtype=np.float32).reshape(len(labels), -1), labels


def read_alignment(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """End times and phones, from lines of `end colour phone` below a header that ends in `#`."""
    with reading(path):
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
        first = lines.index("#") + 1 if "#" in lines else 0
        rows = [line.split() for line in lines[first:] if line]
        if not rows or any(len(row) != 3 for row in rows):
            bad = next((" ".join(row) for row in rows if len(row) != 3), "nothing")
            raise ValueError(f"expected lines of 'end-time colour phone', got: {bad}")
        ends = np.array([float(row[0]) for row in rows])
        if not (np.diff(ends, prepend=0) >= 0).all():
            raise ValueError("end times must not decrease")
    return ends, np.array([row[2] for row in rows])


def _read_voice(folder: Path) -> list[Utterance]:
    # From both sides, so that a file whose partner is missing is noticed.
    files = (path for kind in ("lab", "wav") for path in folder.glob(f"**/{kind}/[!.]*.{kind}"))
    alignments = sorted({path.parent.parent / "lab" / f"{path.stem}.lab" for path in files})
    if not alignments:
        raise DataError(f"{folder} must hold lab/*.lab beside wav/*.wav, got neither.")
    named = [
        _read_utterance(path) for path in tqdm(alignments, "cepstra", leave=False, disable=None)
    ]
    phones = np.unique(np.concatenate([names for _, names in named]))
    return [Utterance(cepstra, np.searchsorted(phones, names)) for cepstra, names in named]


def _read_utterance(alignment: Path) -> tuple[np.ndarray, np.ndarray]:
    ends, phones = read_alignment(alignment)
    sound = alignment.parent.parent / "wav" / f"{alignment.stem}.wav"
    with reading(sound):
        rate, samples = wavfile.read(sound, mmap=True)  # Mapping fails on a truncated file.
        if samples.ndim != 1:
            raise ValueError(f"expected one channel, got {samples.shape[1]}")
        if abs(len(samples) / rate - ends[-1]) > LONGEST_UNLABELLED_SECONDS:
            raise ValueError(f"it lasts {len(samples) / rate:.2f} s, {alignment} {ends[-1]:.2f} s")
        fft_size = 1 << int(rate * WINDOW_SECONDS).bit_length()
        cepstra = python_speech_features.mfcc(
            samples, rate, WINDOW_SECONDS, FRAME_SECONDS, nfft=fft_size, winfunc=np.hamming
        )
    centres = np.arange(len(cepstra)) * FRAME_SECONDS + WINDOW_SECONDS / 2
    aligned = centres < ends[-1]
    return cepstra[aligned].astype(np.float32), phones[np.searchsorted(ends, centres[aligned])]


def _read_npz(path: Path) -> list[Utterance]:
    with reading(path), np.load(path) as archive:
        features, labels, lengths = (archive[name] for name in ("features", "labels", "lengths"))
        if features.ndim != 2 or not np.isfinite(features).all():
            raise ValueError(f"`features` must be finite, frames x values; shape {features.shape}")
        for name, array in (("labels", labels), ("lengths", lengths)):
            if array.ndim != 1 or (array % 1 != 0).any():
                raise ValueError(f"`{name}` must be a vector of whole numbers; shape {array.shape}")
        if not len(features) == len(labels) == lengths.sum() or lengths.min() < 1:
            raise ValueError(
                f"{len(features)} `features`, {len(labels)} `labels`, and positive `lengths` "
                f"must count the same frames; the lengths add up to {lengths.sum()}"
            )
        if labels.min() < 0 or labels.max() >= MOST_CLASSES:
            raise ValueError(
                f"`labels` must be from 0 to {MOST_CLASSES - 1}, "
                f"got {labels.min()} to {labels.max()}"
            )
    starts = np.cumsum(lengths.astype(int))[:-1]
    pieces = np.split(features.astype(np.float32), starts), np.split(labels.astype(int), starts)
    return [Utterance(*pair) for pair in zip(*pieces, strict=True)]
