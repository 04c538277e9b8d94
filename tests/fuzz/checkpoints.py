"""Quantised checkpoints, in their configs and their tensors, and any checkpoint's generation settings."""

import json
import shutil

import safetensors.torch
import torch

from converters.sources.generation import UNSUPPORTED
from tests.fuzz.converting import convert
from tests.fuzz.damage import VALUES, changed, damaged
from tests.support.checkpoints import save_llama
from tests.support.paths import FIXTURES
from tests.support.quantized import SIZES, save_quantized

_VALUES = [*VALUES, 4, 8, 16, 32, 128, [32, 32], [0, 1], "gptq", "awq", "fp8", "group", "block", "channel", "re:("]
_GENERATION = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.1, "eos_token_id": [4, 1]}
_GENERATION |= {"repetition_penalty": 1.1, "max_new_tokens": 9, "max_length": 50, "min_new_tokens": 1}
_GENERATION |= {"no_repeat_ngram_size": 3, "stop_strings": ["a"], "suppress_tokens": [7], "bad_words_ids": [[9]]}
_GENERATION |= {"begin_suppress_tokens": [8], "sequence_bias": [[[10], -1.5]], "bos_token_id": 2}
_DTYPES = [torch.int8, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float8_e4m3fn, torch.bool]


def _change_a_tensor(path, random):
    tensors = safetensors.torch.load(path.read_bytes())
    name = random.choice([name for name in sorted(tensors) if "_proj" in name])
    tensor = tensors.pop(name)
    flat = tensor.reshape(-1)
    forms = [flat, flat[:1], flat[:0], flat[0], tensor[None], torch.atleast_2d(tensor).T, torch.atleast_1d(tensor)[1:]]
    forms += [tensor.float().to(random.choice(_DTYPES)), torch.atleast_1d(tensor)[..., :1]]
    forms += [(tensor.float() * factor).to(tensor.dtype) for factor in (0, -1, 1e9, torch.nan)]
    other = name.rpartition(".")[0] + random.choice([".weight", ".g_idx", ".weight_g_idx", ".bias", ".qzeros"])
    tensors |= random.choice([{}, {other: tensor}, {name: tensor, other: flat}, *[{name: random.choice(forms)}] * 9])
    safetensors.torch.save_file({key: each.contiguous().clone() for key, each in tensors.items()}, path)


def prepare(folder):
    base = save_llama(folder / "base", **SIZES)
    names = sorted(path.stem for path in (FIXTURES / "quantized").iterdir())
    samples = [save_quantized(base, folder / name, name) for name in names]
    (base / "generation_config.json").write_text(json.dumps(_GENERATION))
    convert(base, folder, in_full=True)

    def attempt(random):
        shutil.rmtree(place := folder / "damaged", ignore_errors=True)
        kind = random.random()
        shutil.copytree(base if kind < 0.25 else random.choice(samples), place)
        weights = place / "model.safetensors"
        if kind < 0.25:
            unsupported = {random.choice(sorted(UNSUPPORTED)): random.choice(VALUES)}
            settings = changed(_GENERATION, random) if kind < 0.22 else unsupported
            (place / "generation_config.json").write_text(json.dumps(settings))
        elif kind < 0.65:
            config = json.loads((place / "config.json").read_text())
            config["quantization_config"] = changed(config["quantization_config"], random, _VALUES)
            (place / "config.json").write_text(json.dumps(config))
        elif kind < 0.9:
            _change_a_tensor(weights, random)
        else:
            data = weights.read_bytes()
            weights.write_bytes(damaged(data, random, [range(int.from_bytes(data[:8], "little")), range(len(data))]))
        convert(place, folder, in_full=random.random() < (0.1 if 0.25 < kind < 0.65 else 0.3))

    return attempt
