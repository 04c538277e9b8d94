"""Speech tokens to sound, beside the makers' code on the same random weights and the same noise."""

import contextlib
import functools
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
import torch

from converters.families import s3gen
from converters.networks.flow import flow_graph
from converters.networks.vocoder import vocoder_graph
from converters.quantize import RECIPES, ConstantPool
from converters.sources.checkpoint import Checkpoint
from edge.backends import Backend, Graph
from edge.bundle import names
from edge.bundle.container import Bundle, Kind, Part, write_bundle
from edge.bundle.voice import Voice
from edge.errors import CheckpointError
from edge.speech import token_to_wave as sound_module
from edge.speech.token_to_wave import TokenToWave
from tests.speech import reference

pytestmark = pytest.mark.speech


@pytest.fixture(scope="module")
def model():
    return reference.s3gen()


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return without_t3(reference.save_s3gen(model, tmp_path_factory.mktemp("s3gen")))


@pytest.fixture(scope="module")
def sounds(folder):
    """Gives the sound model of a recipe, on graphs that stay loaded from test to test."""
    checkpoint = Checkpoint(folder)
    spec = s3gen.read(checkpoint)
    checkpoint.require_all_read(["model_type"])

    @functools.cache
    def bundle(recipe):
        graphs = {
            names.FLOW: flow_graph(ConstantPool(RECIPES[recipe].for_encoders()), spec),
            names.VOCODER: vocoder_graph(spec),
        }
        path = folder / f"{recipe}.litertlm"
        write_bundle(path, [Part(Kind.GRAPH, graph.write, {"model_type": name}) for name, graph in graphs.items()])
        return Bundle(path)

    with contextlib.ExitStack() as stack:

        @functools.cache
        def graph(recipe, backend, name):
            return stack.enter_context(contextlib.closing(Graph(bundle(recipe), name, Backend(backend, 2))))

        yield lambda recipe="none", backend="cpu": TokenToWave(functools.partial(graph, recipe, backend))


def without_t3(folder):
    safetensors.numpy.save_file({}, folder / "t3_cfg.safetensors")
    return folder


def voice_of(conditioning):
    speaker, tokens, mel = (conditioning[key][0].numpy() for key in ("embedding", "prompt_token", "prompt_feat"))
    return Voice(speaker, tokens.astype(np.int32), speaker, tokens.astype(np.int32), mel)


def speech_tokens(count):
    return np.random.default_rng(count).integers(reference.CODES, size=count).tolist()


def spectrogram(frames):
    return np.random.default_rng(frames).standard_normal((frames, reference.MEL_BINS), np.float32)


def seeded():
    return np.random.default_rng(7)


def go_on():
    pass


def error(ours, theirs):
    """The root mean square of the difference, over that of theirs."""
    assert (ours.shape, ours.dtype) == (theirs.shape, np.float32)
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def their_rows(model, conditioning, tokens):
    ids = torch.cat([conditioning["prompt_token"], torch.tensor([tokens])], 1)
    rows, _ = model.flow.encoder(model.flow.input_embedding(ids), torch.tensor([ids.shape[1]]))
    return model.flow.encoder_proj(rows)[0].numpy()


def their_mel(model, conditioning, tokens):
    with reference.drawing_from(seeded()):
        return model.flow_inference(torch.tensor([tokens]), ref_dict=dict(conditioning), finalize=True)[0].numpy().T


def their_pitch(model, mel):
    return model.mel2wav.f0_predictor(torch.from_numpy(mel.T[None]))[0].numpy()


def their_waveform(model, mel):
    """By their whole `inference`, which also fades in."""
    given = mock.patch.object(model, "flow_inference", return_value=torch.from_numpy(mel.T[None]))
    with reference.drawing_from(seeded()), given:
        return model.inference(None)[0][0].numpy()


def our_mel(sound, conditioning, tokens):
    voice = voice_of(conditioning)
    return sound.generate_mel(voice, sound.encode(voice, tokens), seeded(), go_on)


@pytest.mark.parametrize("count", [9, 150, 1])
def test_the_encoder_agrees(model, sounds, count):
    conditioning, tokens = reference.flow_conditioning(0), speech_tokens(count)
    assert error(sounds().encode(voice_of(conditioning), tokens), their_rows(model, conditioning, tokens)) < 2e-5


@pytest.mark.parametrize(("count", "prompt_frames"), [(5, 12), (17, 13), (1, 12), (2, 9)])
def test_the_mel_agrees(model, sounds, count, prompt_frames):
    conditioning, tokens = reference.flow_conditioning(count, 6, prompt_frames), speech_tokens(count)
    assert error(our_mel(sounds(), conditioning, tokens), their_mel(model, conditioning, tokens)) < 2e-5


@pytest.mark.parametrize("frames", [11, 40, 2])
def test_the_waveform_agrees(model, sounds, frames):
    """The sines' phases add up the pitch's rounding errors, so the closest comparison gives both sides one pitch."""
    mel = spectrogram(frames)
    pitch, ours = sounds().predict_pitch(mel), sounds().vocode(mel, seeded(), go_on)
    assert 0.01 < np.abs(ours).max() < 0.9
    assert error(pitch, their_pitch(model, mel)) < 2e-5
    assert error(ours, their_waveform(model, mel)) < 1e-3
    with mock.patch.object(model.mel2wav.f0_predictor, "forward", return_value=torch.from_numpy(pitch[None])):
        assert error(ours, their_waveform(model, mel)) < 3e-5


def test_that_comparison_has_voiced_and_unvoiced_frames(model):
    assert 0 < np.sum(their_pitch(model, spectrogram(40)) > 10) < 40


def test_a_loud_waveform_is_limited_as_theirs_is(model, sounds):
    theirs = their_waveform(model, loud := 60 * spectrogram(6))
    assert 0.01 < np.mean(np.abs(theirs) == np.float32(0.99)) < 0.9
    assert error(sounds().vocode(loud, seeded(), go_on), theirs) < 1e-3


def test_chunks_equal_the_whole(sounds, monkeypatch):
    whole = sounds().vocode(spectrogram(70), seeded(), go_on)
    monkeypatch.setattr(sound_module, "_CHUNK", 23)
    np.testing.assert_allclose(sounds().vocode(spectrogram(70), seeded(), go_on), whole, atol=1e-6, rtol=0)


def test_one_frame_is_silent(sounds):
    """The makers' fade-in fails on it."""
    assert sounds().vocode(spectrogram(1), seeded(), go_on).tolist() == [0] * 480


def test_int8_stays_close(model, sounds):
    conditioning, tokens, sound = reference.flow_conditioning(1), speech_tokens(12), sounds("int8")
    assert 1e-3 < error(sound.encode(voice_of(conditioning), tokens), their_rows(model, conditioning, tokens)) < 0.04
    assert 1e-3 < error(our_mel(sound, conditioning, tokens), their_mel(model, conditioning, tokens)) < 0.04
    assert error(sound.vocode(spectrogram(5), seeded(), go_on), their_waveform(model, spectrogram(5))) < 1e-3


def test_the_interpreter_agrees(sounds):
    conditioning, tokens, interpreted = reference.flow_conditioning(2), speech_tokens(3), sounds(backend="tflite")
    mel = our_mel(sounds(), conditioning, tokens)
    assert error(our_mel(interpreted, conditioning, tokens), mel) < 2e-5
    assert error(interpreted.vocode(mel, seeded(), go_on), sounds().vocode(mel, seeded(), go_on)) < 1e-4


def test_a_check_can_cancel(sounds):
    sound, voice = sounds(), voice_of(reference.flow_conditioning(0))
    with pytest.raises(TimeoutError):
        sound.generate_mel(voice, sound.encode(voice, [1]), seeded(), mock.Mock(side_effect=[None, None, TimeoutError]))
    with pytest.raises(TimeoutError):
        sound.vocode(spectrogram(3), seeded(), mock.Mock(side_effect=[None, TimeoutError]))


def rewritten(folder, target, rename):
    tensors = safetensors.numpy.load_file(folder / "s3gen.safetensors")
    kept = {rename(name): tensor for name, tensor in tensors.items() if rename(name)}
    safetensors.numpy.save_file(kept, target / "s3gen.safetensors")
    return Checkpoint(without_t3(target))


def test_the_older_names_of_weight_norm_are_read(model, folder, tmp_path):
    def older(name):
        name = name.replace("parametrizations.weight.original0", "weight_g")
        return name.replace("parametrizations.weight.original1", "weight_v")

    checkpoint = rewritten(folder, tmp_path, older)
    first = s3gen.read(checkpoint).vocoder.first.weight.read()
    checkpoint.require_all_read(["model_type"])
    assert error(first, model.mel2wav.conv_pre.weight.numpy().transpose(0, 2, 1)) < 1e-6


def test_a_missing_layer_is_named(folder, tmp_path):
    checkpoint = rewritten(folder, tmp_path, lambda name: None if ".mid_blocks." in name else name)
    with pytest.raises(CheckpointError, match=r"lacks the weight flow\.decoder\.estimator\.mid_blocks\.0"):
        s3gen.read(checkpoint)
