"""Writes the files that growth.py's rows read. Its models have random weights."""

import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import PIL.Image
import safetensors.numpy
import shapes
import soundfile
from harness import ROOT

import converters

sys.path.append(str(ROOT))  # for the tests' writers of tiny models, which load torch and are imported late

TINY = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "tie_word_embeddings": True}
_GROUP = 128


def write(rows: Sequence[str], folder: str, scales: Sequence[int]) -> None:
    writers = {"picture": _picture, "clip": _clip, "tokenizer": _tokenizer}
    writers |= {"gguf": _gguf, "gptq": _gptq, "adapter": _adapter}
    for row in writers.keys() & rows:
        for scale in scales:
            writers[row](Path(folder), scale)
    if {"examples", "batch", "responses", "sets"} & set(rows):
        _chat_model(Path(folder))


def _picture(folder: Path, scale: int) -> None:
    size = round(4000 * scale**0.5), round(3000 * scale**0.5)
    PIL.Image.open(ROOT / "assets/house.jpg").resize(size).save(folder / f"{scale}.jpg")


def _clip(folder: Path, scale: int) -> None:
    samples, rate = soundfile.read(ROOT / "tests/fixtures/speech/long.ogg")
    soundfile.write(folder / f"{scale}.flac", np.tile(samples[: 60 * rate], scale), rate)


def _tokenizer(folder: Path, scale: int) -> None:
    shapes.write(folder / str(scale), TINY | {"vocab_size": 26_000 * scale})
    converters.convert(folder / str(scale), folder / f"{scale}.litertlm", context=256)


def _chat_model(folder: Path) -> None:
    from tests.support.checkpoints import save_llama

    checkpoint = save_llama(folder / "chat", max_position_embeddings=8192)
    converters.convert(checkpoint, folder / "chat.litertlm", context=8192)


def _llama(folder: Path, scale: int) -> Path:
    """A checkpoint with three layers for each step of `scale`, each of 0.8 million weights."""
    from tests.support.checkpoints import save_llama

    checkpoint = folder / f"llama-{scale}"
    if not checkpoint.exists():
        save_llama(checkpoint, hidden_size=256, intermediate_size=768, num_hidden_layers=3 * scale)
    return checkpoint


def _gguf(folder: Path, scale: int) -> None:
    from tests.support.gguf_files import contents_of, write_gguf

    write_gguf(folder / f"{scale}.gguf", *contents_of(_llama(folder, scale)), "Q4_0")


def _gptq(folder: Path, scale: int) -> None:
    """Random codes of four bits, eight to a word, about a zero point of 8. The format stores that as 7."""
    checkpoint = shutil.copytree(_llama(folder, scale), folder / f"gptq-{scale}")
    tensors = safetensors.numpy.load_file(checkpoint / "model.safetensors")
    random = np.random.default_rng(0)
    for module in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        outputs, inputs = tensors.pop(f"{module}.weight").shape
        tensors[f"{module}.qweight"] = random.integers(-(2**31), 2**31, (inputs // 8, outputs), np.int32)
        tensors[f"{module}.qzeros"] = np.full((inputs // _GROUP, outputs // 8), 0x77777777, np.int32)
        tensors[f"{module}.scales"] = np.full((inputs // _GROUP, outputs), 0.01, np.float16)
    safetensors.numpy.save_file(tensors, checkpoint / "model.safetensors")
    config = json.loads((checkpoint / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "sym": True}
    (checkpoint / "config.json").write_text(json.dumps(config))


def _adapter(folder: Path, scale: int) -> None:
    from tests.support.lora import save_adapter

    checkpoint = _llama(folder, scale)
    save_adapter(checkpoint, folder / f"peft-{scale}", r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    converters.convert(checkpoint, folder / f"base-{scale}.litertlm", context=256, lora_rank=16)
