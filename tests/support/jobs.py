"""Work that gives arrays to compare between backends. It runs in any environment, so it imports only the runtime.

As a program: jobs.py JOB BUNDLE OUT.npy, on the tflite backend.
"""

import sys

import numpy as np
import PIL.Image

import edge
from edge.executor import Executor
from edge.executor.adapter import LoraAdapter
from edge.executor.batch import make_batch
from edge.speech.window import WhisperEncoder

IDS = np.random.default_rng(0).integers(6, 280, 150).tolist()
PROSE = (
    "The ferry leaves the island at seven in the morning, and by the time it reaches the harbour the market has "
    "opened. Fishermen sell their catch from wooden crates, children run between the stalls, and the smell of fresh "
    "bread drifts down from the bakery on the hill. In winter the crossing takes longer, because the wind is strong."
)


def _logprobs(reply):
    return np.array([[value for _, value in sorted(step.top.items())] for step in reply.logprobs])


def _sound(seconds):
    time = np.arange(round(seconds * 16_000)) / 16_000
    noise = np.random.default_rng(0).normal(0, 0.02, len(time))
    return (0.4 * np.sin(2 * np.pi * (200 + 300 * time) * time) + noise).astype(np.float32)


def text(engine):
    """A prefill, single steps that cross into a larger window, and a wide step."""
    session = engine.session()
    session.prefill(IDS[:58])
    return np.concatenate([*(session.logits([token]) for token in IDS[58:70]), session.logits(IDS[70:])])


def short(engine):
    session = engine.session()
    session.prefill(IDS[:20])
    return session.logits(IDS[20:26])


def prose(engine):
    return engine.session().logits(engine.tokenize(PROSE))


def batch(engine):
    """Two sequences of different lengths in the batched signature."""
    return _batch(engine._open().decoder, None)


def adapted(engine):
    decoder = engine._open().decoder
    return _batch(decoder, random_adapter(decoder))


def random_adapter(decoder):
    random = np.random.default_rng(0)

    def factors(sizes):
        return {
            name: (random.normal(0, 0.1, (inputs, 2)), random.normal(0, 0.1, (2, outputs)))
            for name, (outputs, inputs) in sorted(sizes.items())
        }

    return LoraAdapter.load(decoder, "random", factors).scaled(1)


def _batch(decoder, adapter):
    assert decoder.has_batch
    long, short = Executor(decoder, adapter=adapter), Executor(decoder, adapter=adapter)
    long.prefill(IDS[:60])
    short.prefill(IDS[100:120])
    rows = make_batch([long, short])
    return np.array([*(row.copy() for token in IDS[:8] for row in rows.decode([token] * 2)), long.decode(IDS[0])])


def _answer(engine, medium):
    reply = engine.conversation().send([medium, "Who is there?"], max_tokens=1, ignore_eos=True, top_logprobs=1 << 20)
    return _logprobs(reply)


def picture(engine):
    coarse = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8))
    return _answer(engine, edge.Image(coarse.resize((40, 30), PIL.Image.Resampling.BICUBIC)))


def clip(engine):
    return _answer(engine, edge.Audio(_sound(0.5), sample_rate=16_000))


def speech(engine):
    """The decoder's logits over what the encoder heard."""
    model = engine._open()
    executor = Executor(model.decoder, WhisperEncoder(model, model.transcription).encode(_sound(1.5)))
    executor.prefill(IDS[:4])
    return np.array([executor.decode(token).copy() for token in IDS[4:20]])


def run(job, bundle, backend, threads=2):
    with edge.Engine(bundle, backend=backend, threads=threads) as engine:
        return globals()[job](engine)


if __name__ == "__main__":
    np.save(sys.argv[3], run(sys.argv[1], sys.argv[2], "tflite"))
