"""Fashion-MNIST, or MNIST itself: the four IDX files, gzipped or not."""

import functools
import gzip
import math
from pathlib import Path

import numpy as np

from benchmarks.data import DataError, debian, reading


@functools.cache
def load(source: Path | None) -> list[tuple[np.ndarray, np.ndarray]]:
    """Train, held-out and test pairs of (pixels in [0, 1], labels)."""
    folder = debian.locate("dataset-fashion-mnist", source)
    (images, labels), test = _read_pair(folder, "train"), _read_pair(folder, "t10k")
    if images.shape[1:] != test[0].shape[1:]:
        raise DataError(f"The train and t10k images in {folder} must have the same size.")
    cut = len(labels) * 5 // 6
    return [(images[:cut], labels[:cut]), (images[cut:], labels[cut:]), test]


def _read_pair(folder: Path, prefix: str) -> tuple[np.ndarray, np.ndarray]:
    images = _read_idx(folder, f"{prefix}-images", dimensions=3)
    labels = _read_idx(folder, f"{prefix}-labels", dimensions=1)
    if len(images) != len(labels) or labels.max(initial=0) > 9:
        raise DataError(
            f"{prefix}-labels in {folder} must give each of {len(images)} images a class from 0 "
            f"to 9, got {len(labels)} labels up to {labels.max(initial=0)}."
        )
    return images.astype(np.float32) / 255, labels.astype(np.int32)


def _read_idx(folder: Path, stem: str, dimensions: int) -> np.ndarray:
    name = f"{stem}?idx{dimensions}-ubyte*"
    path = min((path for path in folder.rglob(name) if path.is_file()), default=None)
    if path is None:
        raise DataError(f"{folder} must hold {stem}-idx{dimensions}-ubyte or its .gz, got neither.")
    with reading(path):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if content[:4] != bytes([0, 0, 8, dimensions]):
            raise ValueError(f"not an IDX file of bytes in {dimensions} dimensions")
        shape = np.frombuffer(content, ">u4", dimensions, offset=4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions)
        if values.size != math.prod(shape):
            raise ValueError(f"its header promises shape {shape}, but {values.size} bytes follow")
        return values.reshape(shape)
