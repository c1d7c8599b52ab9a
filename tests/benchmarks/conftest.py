"""Tiny stand-ins for the data sets, in the real formats."""

import gzip
import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy.io import wavfile


def write_idx(path, array):
    content = (
        bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
    )
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


@pytest.fixture
def corpus(tmp_path):
    """One folder with a voice of three tones, IDX images of bars, fortunes and glosses."""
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
    kinds = [("animal", 5), ("food", 13)] * 60
    lines = [
        f'{i:08} {number:02} n 01 word 0 000 | a {kind} of kind {i}; "an example"  \n'
        for i, (kind, number) in enumerate(kinds)
    ]
    (folder / "data.noun").write_text("  1 The licence.\n" + "".join(lines))
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Every model is one narrow, random layer, under the names that each of them uses."""
    dense = [f"attention.{a}.{b}" for a in ("self", "attention") for b in ("query", "key", "value")]
    dense += ["attention.output.dense", "intermediate.dense", "output.dense", "mlp.fc1", "mlp.fc2"]
    norms = ["attention.output.LayerNorm", "output.LayerNorm", "norm1", "norm2"]
    t5 = "encoder.block.0.layer."
    shapes = {
        "embeddings.word_embeddings.weight": (110, 64),
        "embeddings.position_embeddings.weight": (8, 64),
        "embeddings.token_type_embeddings.weight": (2, 64),
        "embeddings.position_embeddings": (1, 10, 64),
        "embeddings.cls_token": (1, 1, 64),
        "embeddings.mask_token": (1, 64),
        **{f"encoder.layer.0.layer_scale{i}.lambda1": (64,) for i in (1, 2)},
        **dict.fromkeys(("shared.weight", "wte.weight", "wpe.weight"), (110, 64)),
        **{f"{t5}0.SelfAttention.{part}.weight": (64, 64) for part in "qkvo"},
        **{f"{t5}1.DenseReluDense.{part}.weight": (64, 64) for part in ("wi", "wo")},
        **{f"{t5}{i}.layer_norm.weight": (64,) for i in (0, 1)},
        f"{t5}0.SelfAttention.relative_attention_bias.weight": (32, 1),
        "encoder.final_layer_norm.weight": (64,),
        "h.0.attn.c_attn.weight": (64, 192),
        "h.0.attn.c_attn.bias": (192,),
    }
    layers = {
        **{f"encoder.layer.0.{name}": (64, 64) for name in dense},
        **{f"encoder.layer.0.{name}": (64,) for name in norms},
        **dict.fromkeys(
            ("embeddings.LayerNorm", "layernorm", "h.0.ln_1", "h.0.ln_2", "ln_f"), (64,)
        ),
        **dict.fromkeys(("h.0.attn.c_proj", "h.0.mlp.c_fc", "h.0.mlp.c_proj"), (64, 64)),
        "embeddings.patch_embeddings.projection": (64, 3, 14, 14),
    }
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": (64,)}
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.2, shape).astype("float32") for name, shape in shapes.items()}
    save_file(weights, tmp_path / "model.safetensors")
    words = {"type": "WordLevel", "vocab": {"?": 100, "animal": 101, "food": 102}, "unk_token": "?"}
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": words}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name: str(tmp_path / name))
