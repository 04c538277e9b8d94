"""Encoders on the GPU, each by its own option, and the decoders that take their rows."""

import numpy as np
import pytest

from edge.bundle import names
from edge.executor import Executor
from edge.speech.window import WhisperEncoder
from tests.support.checkpoints import assert_close
from tests.support.multimodal import OMNI, all_logprobs, ask, clip, picture, save_gemma3, save_idefics3
from tests.support.whisper import START, save_whisper, sound

pytestmark = pytest.mark.gpu


def kind(engine, section):
    return engine._model.graphs.open(section).backend.kind


@pytest.mark.parametrize("family", ["Gemma 3", "Gemma 4", "Idefics3"])
def test_a_picture_gives_the_reply_of_the_cpu(family, tmp_path, convert, pair):
    source = (
        OMNI if family == "Gemma 4" else {"Gemma 3": save_gemma3, "Idefics3": save_idefics3}[family](tmp_path / "s")
    )
    engines = pair(convert(source, context=512), vision_backend="gpu")
    cpu, on_gpu = (all_logprobs(ask(engine.conversation(), [picture(), "Who is there?"])) for engine in engines)
    assert_close(on_gpu, cpu)
    assert kind(engines[1], names.VISION_ENCODER) == "gpu"


def test_a_clip_on_the_gpu_beside_a_decoder_on_the_cpu(convert, pair):
    engines = pair(convert(OMNI), backend="cpu", audio_backend="gpu")
    cpu, on_gpu = (all_logprobs(ask(engine.conversation(), [clip(), "Who is there?"])) for engine in engines)
    assert_close(on_gpu, cpu)
    sections = names.DECODER, names.VISION_ENCODER, names.AUDIO_ENCODER
    assert [kind(engines[1], section) for section in sections] == ["cpu", "cpu", "gpu"]


def test_whisper_gives_the_logits_of_the_cpu(tmp_path, convert, pair):
    found = []
    for engine in pair(convert(save_whisper(tmp_path / "source"), context=None), audio_backend="gpu"):
        model = engine._model
        executor = Executor(model.decoder, WhisperEncoder(model, model.transcription).encode(sound(1.5)))
        executor.prefill([START, *range(20, 40)])
        found.append(np.array([executor.decode(token).copy() for token in (7, 8, 9)]))
    assert_close(found[1], found[0])
