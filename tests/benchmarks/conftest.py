"""Tiny stand-ins for the data sets, in the real formats."""

import gzip

import numpy as np
import pytest
from scipy.io import wavfile


def write_idx(path, array):
    content = (
        bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
    )
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


@pytest.fixture
def corpus(tmp_path):
    """One folder with a voice of three tones, IDX images of bars, and fortunes."""
    folder, rng = tmp_path / "corpus", np.random.default_rng(0)
    for name in ("wav", "lab"):
        (folder / name).mkdir(parents=True)
    for index in range(10):
        phones = rng.permutation([0, 1, 2, 0, 1, 2])
        tones = np.concatenate([np.sin(np.arange(3200) * (phone + 1) / 3) for phone in phones])
        noisy = 8000 * tones + rng.normal(0, 200, tones.shape)
        wavfile.write(folder / f"wav/{index}.wav", 16_000, noisy.astype("int16"))
        rows = [f"{0.2 * (i + 1):.5f} 125 {'abc'[phone]}\n" for i, phone in enumerate(phones)]
        (folder / f"lab/{index}.lab").write_text("#\n" + "".join(rows))
    for prefix, suffix in (("train", ".gz"), ("t10k", "")):
        labels = rng.integers(0, 10, 300).astype("uint8")
        images = rng.integers(0, 50, (300, 28, 28)).astype("uint8")
        images[np.arange(300), 2 * labels] = 255
        write_idx(folder / f"{prefix}-images-idx3-ubyte{suffix}", images)
        write_idx(folder / f"{prefix}-labels-idx1-ubyte{suffix}", labels)
    (folder / "sayings").write_text(
        "\n%\n".join(f"Saying {i} is as good as any." for i in range(200))
    )
    (folder / "sayings.dat").touch()
    return folder
