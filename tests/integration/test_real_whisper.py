"""Whisper's released weights, against transformers and on clips as users have them."""

import difflib
import functools
import itertools
import re

import numpy as np
import pytest
import soundfile
import soxr
import transformers

import converters
import edge
from edge.speech.window import Window
from tests.support.command import edge_json
from tests.support.paths import FIXTURES, ROOT

pytestmark = pytest.mark.models

TINY, BASE = "openai/whisper-tiny", "openai/whisper-base"
RATE = 16_000
SHORT = ROOT / "assets/speech.flac"
LONG, FOREIGN = (FIXTURES / f"speech/{name}.ogg" for name in ("long", "foreign"))
SAID = "The little red house stands beside a tall green tree. Please open the window and let the sun in."


def words(text):
    return re.findall(r"\w+", text.lower())


def wrong_words(said, heard):
    edits = difflib.SequenceMatcher(None, words(said), words(heard), autojunk=False).get_opcodes()
    return sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal")


def samples(path):
    return edge.Audio(path).waveform(RATE)


def clip(*parts):
    return edge.Audio(np.concatenate(parts), sample_rate=RATE)


def reference(name, waveform, **options):
    """The ids of transformers' transcript, and its text."""
    processor = transformers.WhisperProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    whole = {"truncation": False, "padding": "longest"} if len(waveform) > 30 * RATE else {}
    inputs = processor(waveform, sampling_rate=RATE, return_attention_mask=True, return_tensors="pt", **whole)
    ids = model.generate(**inputs, return_timestamps=True, **options)[0].tolist()
    return ids, processor.decode(ids, skip_special_tokens=True)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    engines = []

    @functools.cache
    def whisper(name, quantize="int8"):
        path = converters.convert(name, tmp_path_factory.mktemp("whisper") / "model.litertlm", quantize=quantize)
        engines.append(edge.Engine(path))
        return engines[-1]

    yield whisper
    for engine in engines:
        engine.close()


@pytest.mark.parametrize(
    ("name", "path", "task"),
    [(TINY, LONG, "transcribe"), *itertools.product([TINY, BASE], [FOREIGN], ["transcribe", "translate"])],
)
def test_float_ids_for_each_window_are_those_of_transformers(whisper, monkeypatch, name, path, task):
    real, ids = Window.attempt, []

    def attempt(self, prompt, options):
        reading = real(self, prompt, options)
        ids.append([*prompt, *reading.tokens])
        return reading

    monkeypatch.setattr(Window, "attempt", attempt)
    engine, waveform = whisper(name, "none"), samples(path)[: 30 * RATE]
    engine.transcribe(clip(waveform), translate=task == "translate")
    expected, _ = reference(name, waveform, task=task, force_unique_generate_call=True)
    assert ids[0] + engine.tokenize("<|endoftext|>") == expected


@pytest.mark.parametrize("name", [TINY, BASE])
def test_int8_gives_the_words_of_float_and_of_transformers(whisper, name):
    texts = [whisper(name, quantize).transcribe(SHORT).text for quantize in ("none", "int8")]
    assert words(texts[0]) == words(texts[1]) == words(reference(name, samples(SHORT))[1])


@pytest.mark.parametrize(
    ("file", "rate", "channels", "subtype"),
    [
        ("clip.wav", 8000, 1, "PCM_16"),
        ("clip.wav", 44_100, 2, "PCM_24"),
        ("clip.wav", 96_000, 6, "FLOAT"),
        ("clip.wav", 22_050, 1, "PCM_U8"),
        ("clip.aiff", 32_000, 2, "PCM_32"),
        ("clip.flac", 48_000, 2, "PCM_16"),
        ("clip.ogg", 44_100, 2, "VORBIS"),
        ("clip.mp3", 44_100, 2, "MPEG_LAYER_III"),
    ],
)
def test_other_forms_of_a_clip_give_the_same_words(whisper, tmp_path, file, rate, channels, subtype):
    original = samples(LONG)[: round(4.6 * RATE)]
    converted = soxr.resample(original, RATE, rate).clip(-1, 1)
    soundfile.write(tmp_path / file, np.tile(converted[:, None], channels), rate, subtype)
    said = LONG.with_suffix(".txt").read_text().splitlines()[0]
    assert words(whisper(BASE).transcribe(tmp_path / file).text) == words(said)


@pytest.mark.parametrize("name", [TINY, BASE])
def test_a_long_clip_is_transcribed_to_its_end(whisper, name):
    audio, said = edge.Audio(LONG), LONG.with_suffix(".txt").read_text()
    transcript = whisper(name).transcribe(audio)
    assert wrong_words(said, transcript.text) <= 0.05 * len(words(said))
    assert words(transcript.text)[-5:] == words(said)[-5:]
    times = [0, *(time for segment in transcript.segments for time in (segment.start, segment.end)), audio.seconds]
    assert times == sorted(times)
    assert times[-2] > audio.seconds - 1


def test_a_long_clip_in_float_gives_the_words_of_transformers(whisper):
    assert words(whisper(TINY, "none").transcribe(LONG).text) == words(reference(TINY, samples(LONG))[1])


@pytest.mark.parametrize("name", [TINY, BASE])
def test_the_language_is_detected_and_can_be_translated(whisper, name):
    engine = whisper(name)
    transcript = engine.transcribe(FOREIGN)
    assert transcript.language == "de"
    assert words(transcript.text)[:12] == words(FOREIGN.with_suffix(".txt").read_text(encoding="utf-8"))[:12]
    assert engine.transcribe(FOREIGN, language="de") == transcript
    translation = engine.transcribe(FOREIGN, translate=True)
    assert translation.language == "de"
    assert {"family", "and"} <= set(words(translation.text))


@pytest.mark.parametrize("name", [TINY, BASE])
@pytest.mark.parametrize("level", [0, 1e-3, 3e-3, 0.2])
def test_silence_and_hiss_give_no_words(whisper, name, level):
    assert whisper(name).transcribe(clip(np.random.default_rng(0).normal(0, level, 35 * RATE))).text == ""


def test_speech_between_long_pauses_keeps_its_language_and_its_time(whisper):
    hiss = np.random.default_rng(0).normal(0, 1e-3, 30 * RATE)
    transcript = whisper(TINY).transcribe(clip(hiss, np.zeros(15 * RATE), samples(FOREIGN), hiss, hiss))
    assert transcript.language == "de"
    assert transcript.segments[0].start == pytest.approx(45, abs=0.5)
    assert transcript.segments[-1].end == pytest.approx(45 + edge.Audio(FOREIGN).seconds, abs=1)


@pytest.mark.parametrize("name", [TINY, BASE])
def test_pauses_full_of_hiss_add_no_words_and_shift_no_times(whisper, name):
    speech = samples(SHORT)
    waveform = np.random.default_rng(0).normal(0, 3e-3, 40 * RATE)
    for second in (7, 21):
        waveform[second * RATE :][: len(speech)] += speech
    transcript = whisper(name).transcribe(clip(waveform))
    assert len(words(transcript.text)) == 2 * len(words(SAID))
    starts = [segment.start for segment in transcript.segments if "little" in words(segment.text)]
    assert starts == pytest.approx([7, 21], abs=0.5)
    assert transcript.segments[-1].end == pytest.approx(21 + len(speech) / RATE, abs=0.5)


def test_a_speaker_who_repeats_is_not_taken_for_a_loop(whisper):
    assert words(whisper(TINY).transcribe(clip(*[samples(SHORT)] * 6)).text).count("window") == 6


def test_the_main_job(home):
    result = edge_json("transcribe", TINY, SHORT)
    assert result["language"] == "en"
    assert wrong_words(SAID, result["text"]) <= 2  # in transformers too, whisper-tiny mishears two of them
