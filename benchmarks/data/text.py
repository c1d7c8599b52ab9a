"""English text from the `fortunes` collection."""

from pathlib import Path

import numpy as np

from benchmarks.data import DataError, debian, reading

VOCABULARY = 96  # Printable ASCII, and one code for all else.


def load(source: Path | None, length: int) -> list[np.ndarray]:
    """Train, held-out and test windows of `length` characters; no fortune is in two splits."""
    folder = debian.locate("fortunes", source)
    fortunes: set[str] = set()
    for index in folder.rglob("*.dat"):
        with reading(index.with_suffix("")):
            text = index.with_suffix("").read_text("utf-8-sig")
        fortunes.update(" ".join(fortune.split()) for fortune in text.split("\n%\n"))
    if len(fortunes) < 100:
        raise DataError(
            f"{folder} must hold 100 or more fortunes (X beside X.dat), got {len(fortunes)}."
        )
    ordered = sorted(fortunes)
    shuffled = [ordered[i] for i in np.random.default_rng(0).permutation(len(ordered))]
    cut = len(shuffled) // 40
    parts = shuffled[2 * cut :], shuffled[:cut], shuffled[cut : 2 * cut]
    return [_windows("\n".join(part), length) for part in parts]


def _windows(text: str, length: int) -> np.ndarray:
    codes = np.frombuffer(text.encode("ascii", "replace"), np.uint8).astype(np.int32)
    codes = np.clip(codes - 31, 0, VOCABULARY - 1)
    return codes[: len(codes) // length * length].reshape(-1, length)
