"""Pretrained models from the Hugging Face hub, which caches them."""

from pathlib import Path

import huggingface_hub
import numpy as np
from safetensors.numpy import load_file
from tokenizers import Padding, Tokenizer, Truncation

from benchmarks.data import reading


def weights(model: str) -> dict[str, np.ndarray]:
    with reading(Path(model, "model.safetensors")):
        return load_file(huggingface_hub.hf_hub_download(model, "model.safetensors"))


def token_ids(model: str, texts: list[str], length: int) -> np.ndarray:
    """Cut to `length`, or padded with 0."""
    with reading(Path(model, "tokenizer.json")):
        tokenizer = Tokenizer.from_file(huggingface_hub.hf_hub_download(model, "tokenizer.json"))
    tokenizer.truncation, tokenizer.padding = Truncation(length), Padding(length=length)
    return np.array([text.ids for text in tokenizer.compile().encode_batch(texts)], np.int32)
