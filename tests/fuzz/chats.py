"""Saved chats."""

import json

import numpy as np
import safetensors
import safetensors.numpy

import converters
import edge
from edge.chat import serialization as saving
from tests.fuzz.damage import changed, damaged
from tests.support.paths import FIXTURES


def prepare(folder):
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
