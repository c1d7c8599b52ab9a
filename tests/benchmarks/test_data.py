"""Data files are read right, or refused by name."""

import itertools
import re

import numpy as np
import pytest

from benchmarks import decoding
from benchmarks.data import DataError, debian, glosses, images, speech, text


def test_frames_get_the_phone_at_their_centre(corpus):
    features, labels = speech.load(corpus)[0]
    _, phones = speech.read_alignment(corpus / "lab/0.lab")
    assert features.shape == (119, 13)
    assert ["abc"[label] for label in labels[[0, 18, 19, 38, 39]]] == list(phones[[0, 0, 1, 1, 2]])


def test_splits_share_no_utterance_and_splicing_stays_inside_one():
    utterances = [
        speech.Utterance(i + np.array([[0], [0.25], [0.5]]), np.full(3, i)) for i in range(20)
    ]
    parts = [[int(u.labels[0]) for u in part] for part in speech.split(utterances)]
    assert list(map(len, parts)) == [16, 2, 2] and sorted(itertools.chain(*parts)) == list(
        range(20)
    )
    assert speech.spliced(utterances[:2], 1)[0][2:4].tolist() == [[0.25, 0.5, 0.5], [1, 1, 1.25]]


def test_alignments_as_editors_save_them(tmp_path):
    path = tmp_path / "a.lab"
    path.write_bytes("\ufeffseparator ;\r\n# \r\n\r\n 0.5\t125  a \r\n1.0 125 b".encode())
    assert [array.tolist() for array in speech.read_alignment(path)] == [[0.5, 1.0], ["a", "b"]]


@pytest.mark.parametrize(
    ("load", "name"),
    [
        (speech.load, "wav/3.wav"),
        (speech.load, "lab/3.lab"),
        (images.load, "train-images-idx3-ubyte.gz"),
        (images.load, "t10k-labels-idx1-ubyte"),
        (glosses.load, "data.noun"),
    ],
)
@pytest.mark.parametrize("damage", ["missing", "truncated", "garbage"])
def test_a_damaged_file_is_named(corpus, load, name, damage):
    path = corpus / name
    if damage == "missing":
        path.unlink()
    else:
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 2] if damage == "truncated" else b"<html>")
    with pytest.raises(DataError, match=re.escape(name.removesuffix(".gz"))):
        load(corpus)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({}, None),
        ({"labels": np.arange(30.0) % 3}, None),
        ({"labels": np.zeros(29)}, "same frames"),
        ({"labels": np.full(30, -1)}, "`labels` must be from 0"),
        ({"labels": np.full(30, 0.5)}, "whole numbers"),
        ({"features": np.full((30, 2), np.nan)}, "`features` must be finite"),
        ({"features": np.ones(30)}, "`features` must"),
        ({"lengths": None}, "lengths"),
        ({"lengths": [30]}, "at least 3 utterances"),
    ],
)
def test_npz(tmp_path, change, cause):
    arrays = {
        "features": np.arange(60).reshape(30, 2),
        "labels": np.arange(30) % 3,
        "lengths": [5, 10, 15],
    }
    path = tmp_path / "own.npz"
    np.savez(
        path, **{name: array for name, array in (arrays | change).items() if array is not None}
    )
    if cause is None:
        assert speech.load(path)[1].labels.tolist() == [i % 3 for i in range(5, 15)]
    else:
        with pytest.raises(DataError, match=rf"own\.npz.*{cause}"):
            speech.load(path)


def test_images_and_text(corpus):
    (x, y), heldout, test = images.load(corpus)
    assert (len(y), len(heldout[1]), len(test[1])) == (250, 50, 300)
    assert (x[np.arange(250), 2 * y] == 1).all()
    assert bytes((text.load(corpus, 7)[0][0] + 31).tolist()) == b"Saying "


def test_glosses_lose_their_examples_and_the_licence(corpus):
    classes = glosses.load(corpus)
    assert len(classes) == 120 and classes["a food of kind 1"] == 10


def test_without_data_or_apt_the_message_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(debian.platformdirs, "user_cache_path", lambda *_, **__: tmp_path)
    with pytest.raises(DataError, match=r"(?s)festvox-ru.*--data FOLDER"):
        debian.locate("festvox-ru", None)
    assert not (tmp_path / "festvox-ru").exists()


def test_viterbi_finds_the_likeliest_path():
    rng = np.random.default_rng(0)
    hmm = decoding.estimate([rng.integers(0, 3, 20)], 3)
    for log_posteriors in 3 * rng.normal(size=(5, 8, 3)):
        evidence = decoding.ACOUSTIC_SCALE * (log_posteriors - hmm.log_priors)
        paths = np.array(list(itertools.product(range(3), repeat=5)))
        scores = hmm.log_priors[paths[:, 0]] + evidence[np.arange(5), paths].sum(1)
        scores += hmm.log_transitions[paths[:, :-1], paths[:, 1:]].sum(1)
        assert (
            decoding.viterbi(hmm, log_posteriors, 5)[:5].tolist() == paths[scores.argmax()].tolist()
        )


def test_phone_error_counts_edits():
    reference = np.array([0, 0, 1, 1, 2, 2, 0, 0])
    heard = 50 * np.eye(3)[[0, 0, 0, 0, 2, 2, 0, 0]]
    assert (
        decoding.phone_error(decoding.estimate([reference], 3), lambda x: x, heard, [reference])
        == 25
    )
