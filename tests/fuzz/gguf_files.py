"""GGUF files: their bytes, their metadata, their tokenizers and the parts of split ones."""

import shutil

import gguf
import numpy as np

from converters.sources.gguf.header import read_header
from tests.fuzz.converting import convert
from tests.fuzz.damage import changed, damaged
from tests.support.families import save_published
from tests.support.gguf_files import RECORDED, contents_of, recorded_tokenizer, write_gguf

_FAMILIES = ["Llama 3.2", "Qwen2.5, YaRN", "Gemma 3", "Gemma 3n", "Phi-4-mini", "Granite 4 H", "Qwen3.5", "LFM2"]
_VALUES = [True, False, 0, 1, 2, 3, 4, 5, 6, 64, 1 << 20, (1 << 31) - 1, -1.0, 0.0, 0.5, 1e38, np.nan, np.inf]
_VALUES += ["", " ", "a", "a b", "a b c", "<0xZZ>", "é\0", "llama", "yarn", "{{", [0], [-1, 1], [0.5], ["a"], [[1]]]
_OPTIONAL = ["general.alignment", "general.license", "general.type", "general.name", "split.count", "split.no"]
_OPTIONAL += [f"general.sampling.{key}" for key in ("temp", "top_k", "top_p", "min_p", "penalty_repeat", "sequence")]
_OPTIONAL += [f"tokenizer.ggml.{key}" for key in ("add_bos_token", "add_eos_token", "add_space_prefix", "scores")]
_OPTIONAL += [f"tokenizer.ggml.{key}_token_id" for key in ("unknown", "padding", "eot", "eom")]
_OPTIONAL += ["tokenizer.huggingface.json", "tokenizer.chat_template.tool_use", "tokenizer.chat_templates"]
_OPTIONAL += [
    f"NAME.rope.{key}" for key in ("dimension_count", "scaling.type", "scaling.factor", "scaling.attn_factor")
]
_OPTIONAL += [
    f"NAME.{key}" for key in ("vocab_size", "expert_count", "attention.sliding_window", "nextn_predict_layers")
]


def _changed_metadata(metadata, random):
    if random.random() < 0.3:
        key = random.choice(_OPTIONAL).replace("NAME", metadata["general.architecture"])
        return metadata | {key: random.choice(_VALUES)}
    key = random.choice([key for key, value in metadata.items() if value is not None])
    return metadata | {key: changed(metadata[key], random, [*_VALUES, None])}


def _changed_tensors(tensors, random):
    name = random.choice(list(tensors))
    values = tensors[name]
    forms = [values.ravel(), values[:1], values[None], values.T, values * 0, values * np.nan, -values]
    others = {key: each for key, each in tensors.items() if key != name}
    new_name = random.choice([name, name, name, name.replace("0", "9"), "rope_freqs.weight", "output.weight"])
    return others | {new_name: np.ascontiguousarray(random.choice(forms))}


def _compare_with_the_package(path):
    ours = read_header(path)
    try:
        theirs = gguf.GGUFReader(path)
    except (ValueError, KeyError):
        return
    assert [(each.name, each.offset) for each in ours.tensors] == [(t.name, t.data_offset) for t in theirs.tensors]


def prepare(folder):
    samples = [contents_of(save_published(folder / name, name)) for name in _FAMILIES]
    metadata, tensors = samples[0]
    for name in RECORDED["cases"]:
        with_tokenizer = metadata | recorded_tokenizer(name)
        table = np.ones((len(with_tokenizer["tokenizer.ggml.tokens"]), 64), np.float32)
        samples.append((with_tokenizer, tensors | {"token_embd.weight": table}))
    (folder / "split").mkdir()
    write_gguf(folder / "split/model.gguf", metadata, tensors, "Q4_0", tensors_in_a_part=15)
    whole = write_gguf(folder / "whole.gguf", metadata, tensors, "Q8_0")
    convert(whole, folder, in_full=True)

    def attempt(random):
        shutil.rmtree(place := folder / "damaged", ignore_errors=True)
        place.mkdir()
        path = place / "model.gguf"
        if (kind := random.random()) < 0.4:
            files = [whole] if kind < 0.25 else sorted((folder / "split").iterdir())
            path = random.choice([place / shutil.copy(file, place) for file in files])
            end = read_header(path).tensors[0].offset
            path.write_bytes(
                damaged(path.read_bytes(), random, [range(200), range(end), range(max(0, end - 2500), end)])
            )
            if random.random() < 0.05:
                _compare_with_the_package(path)
        else:
            metadata, tensors = random.choice(samples[: random.choice([len(_FAMILIES), None])])
            if kind < 0.9:
                metadata = _changed_metadata(metadata, random)
            else:
                tensors = _changed_tensors(tensors, random)
            try:
                write_gguf(path, metadata, tensors)
            except Exception:  # GGUF cannot hold that, such as a list of mixed types
                return
        convert(path, folder, in_full=random.random() < 0.05)

    return attempt
