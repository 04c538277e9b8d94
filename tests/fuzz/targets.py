"""What is fuzzed. Each target makes its samples in a folder, and returns a function that tries one random damage.

That function may raise an EdgeError. Anything else, a crash or a hang is a fault.
"""

import json
import os

import numpy as np
import safetensors
import safetensors.numpy

import converters
import edge
from edge.bundle.container import Bundle, Kind
from edge.bundle.media import SynthesisConfig
from edge.bundle.tflite import schema
from edge.bundle.voice import read_voice
from edge.chat import serialization as saving
from edge.templates.markup import CALL_FORMATS, THOUGHTS
from edge.text.reply_parser import ReplyParser
from tests.support.external import both_forms
from tests.support.foreign import fixture, without_checksums
from tests.support.paths import FIXTURES

_NUMBERS = [0, 1, 2, 3, 7, 127, 255, 256, 65535, 1 << 20, (1 << 31) - 1, 1 << 31, (1 << 32) - 1]
_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    1 << 40,
    1 << 70,
    0.5,
    "",
    "text",
    "image",
    "user",
    [],
    [[]],
    [0, 0, 0],
    {},
    {"a": 1},
]


def damaged(data, random, regions=None):
    """With a few bytes or numbers changed inside the regions."""
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 1, 2, 5])):
        at, kind = random.choice(random.choice(regions or [range(len(data))])), random.random()
        if kind < 0.4:
            data[at] ^= 1 << random.randrange(8)
        elif kind < 0.7:
            data[at] = random.randrange(256)
        else:
            at -= at % 4
            data[at : at + 4] = random.choice(_NUMBERS).to_bytes(4, "little")
    return data[: random.randrange(len(data))] if random.random() < 0.02 else data


def changed(value, random):
    """JSON with one value replaced, dropped or repeated."""
    if not (isinstance(value, dict | list) and value) or random.random() < 0.1:
        return random.choice(_VALUES)
    copy, key = value.copy(), random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (kind := random.random()) < 0.1:
        del copy[key]
    elif kind < 0.15 and isinstance(copy, list):
        copy.append(copy[key])
    else:
        copy[key] = changed(copy[key], random)
    return copy


def _tables(bundle, section):
    """A section's bytes, but for the weights that follow a graph's tables."""
    end = section.end
    if section.kind == Kind.WEIGHTS:
        end = section.begin + 1
    elif section.kind == Kind.GRAPH:
        model = schema.Model.GetRootAs(bundle.stored(section))
        offsets = [model.Buffers(index).Offset() for index in range(model.BuffersLength())]
        end = min([end, *(section.begin + offset for offset in offsets if offset > 1)])
    return range(section.begin, end)


def _use(path):
    with edge.Engine(path, threads=1) as engine:
        engine.session().generate([5, 6, 7], max_tokens=2)
        engine.conversation().send("Hi", max_tokens=2)


def bundles(folder):
    own, external = both_forms(FIXTURES / "gemma4-ple/checkpoint", folder, context=64)
    samples = []
    for path in (own, external, fixture("llama-static"), fixture("llama-magic")):
        _use(path)
        bundle, data = Bundle(path), without_checksums(path)
        header = range(int.from_bytes(data[24:32], "little"))
        samples.append((data, [header, *(_tables(bundle, section) for section in bundle.sections)]))

    def attempt(random):
        data, regions = random.choice(samples)
        (path := folder / f"{os.getpid()}.litertlm").write_bytes(damaged(data, random, regions))
        try:
            if random.random() < 0.25:
                edge.inspect(path)
            _use(path)
        finally:
            path.unlink()

    return attempt


def chats(folder):
    """Half of the damage is sealed with a fresh checksum, as a program that edits the file would do."""
    omni = FIXTURES / "gemma4-omni"
    engine = edge.Engine(converters.convert(omni / "checkpoint", folder / "omni.litertlm"), threads=1)
    chat, sample = engine.conversation(system="Be brief."), folder / "sample.chat"
    picture, clip = edge.Image(np.zeros((8, 8, 3), np.uint8)), edge.Audio(np.ones(1600), sample_rate=16_000)
    chat.send([picture, clip, "Hi"], max_tokens=3)
    chat.save(sample)
    assert engine.restore(sample).send("More", max_tokens=1).stats.cached_tokens
    with safetensors.safe_open(sample, "numpy") as file:
        header, tensors = file.metadata(), safetensors.numpy.load_file(sample)
    data = sample.read_bytes()

    def attempt(random):
        path, text, arrays = folder / "damaged.chat", header["chat"], dict(tensors)
        if (kind := random.random()) < 0.5:
            path.write_bytes(damaged(data, random, [range(8 + int.from_bytes(data[:8], "little")), range(len(data))]))
        else:
            name = random.choice(sorted(arrays))
            if kind < 0.85:
                text = json.dumps(changed(json.loads(text), random))
            elif kind < 0.88:
                del arrays[name]
            else:
                forms = [arrays[name][..., :1], arrays[name].ravel(), arrays[name].astype(np.int8), np.zeros(())]
                arrays[name] = random.choice(forms).copy()
            safetensors.numpy.save_file(arrays, path, header | {"chat": text, "crc32": saving._checksum(text, arrays)})
        engine.restore(path).send("More", max_tokens=1)

    return attempt


def voices(folder):
    import torch

    tokens, settings = torch.arange(4)[None], SynthesisConfig(1, 0, 9, 9, 6561, 4100, 34, 8, 6, 5)
    own = {"speaker_emb": torch.ones(1, 8), "cond_prompt_speech_tokens": tokens, "clap_emb": None}
    flow = {"prompt_token": tokens, "prompt_feat": torch.ones(1, 8, 5), "embedding": torch.ones(1, 6)}
    torch.save({"t3": own, "gen": flow}, sample := folder / "conds.pt")
    read_voice(sample, settings)
    data = sample.read_bytes()

    def attempt(random):
        (path := folder / "damaged.pt").write_bytes(damaged(data, random, [range(800), range(len(data))]))
        read_voice(path, settings)

    return attempt


def replies(_):
    scraps = [*' \n"{}[]<>\\:,;é\0', '"name"', '"arguments"', '"parameters"', "call:f", "None", "1e999", "\\ud800"]
    scraps += ['{"name": "f", "arguments": {"a": [1, "b"]}}', '{"name":"f","parameters":', "[" * 2000, "9" * 5000]

    def attempt(random):
        thought, form, opened = random.choice(THOUGHTS), random.choice(CALL_FORMATS), random.random() < 0.2
        markers = [thought.start, thought.end, *thought.around_answer, form.start, form.end, form.quote, *form.inner]
        special = {marker for marker in markers if marker and random.random() < 0.5}
        words = random.choices([*markers * 2, form.start, *scraps], k=random.randint(1, 20))
        text = "".join(word if random.random() < 0.9 else word[: random.randint(0, len(word))] for word in words)

        def parsed(cuts):
            parser = ReplyParser(thought, form, special, opened=opened)
            parts = [parser.push(text[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
            parts.append(parser.push("", last=True))
            json.dumps([call.arguments for call in parser.calls], allow_nan=False, ensure_ascii=False).encode()
            return *map("".join, zip(*parts, strict=True)), parser.calls

        assert parsed([]) == parsed(sorted(random.choices(range(len(text) + 1), k=5))), text

    return attempt


TARGETS = {target.__name__: target for target in (bundles, chats, voices, replies)}
