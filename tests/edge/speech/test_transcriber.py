"""Transcription, with tiny random Whisper checkpoints whose window is two seconds long."""

import dataclasses
import json
import shutil
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch
import transformers

import converters
import edge
from edge.bundle import names
from edge.executor import Executor
from edge.media.mel import log_mel
from edge.speech.activity import active_stretches
from edge.speech.timestamps import TimestampRules
from edge.speech.window import Hypothesis, WhisperEncoder, Window
from tests.support.checkpoints import assert_close, edit_json
from tests.support.command import edge_command, edge_json
from tests.support.paths import ROOT
from tests.support.whisper import (
    CONTEXT,
    DE,
    EN,
    END,
    FR,
    NO_SPEECH,
    RATE,
    START,
    TOKENIZER,
    TRANSCRIBE,
    VOCABULARY,
    WINDOW_S,
    ZERO,
    clip,
    reference,
    save_whisper,
    says,
    sound,
)

NOISES = ["white", "pink", "hum", "offset"]


def steady(kind, seconds, level, seed=0):
    """Noise with a deviation of `level`."""
    white = np.random.default_rng(seed).normal(size=round(seconds * RATE))
    time = np.arange(len(white)) / RATE
    hertz = np.fft.rfftfreq(len(white), 1 / RATE).clip(min=20)
    shapes = {
        "white": white,
        "offset": white,
        "pink": np.fft.irfft(np.fft.rfft(white) / np.sqrt(hertz), len(white)),
        "hum": sum(np.sin(2 * np.pi * 50 * harmonic * time) / harmonic for harmonic in range(1, 9)),
    }
    return (level * shapes[kind] / shapes[kind].std() + 0.1 * (kind == "offset")).astype(np.float32)


def cues(transcript):
    return [dataclasses.astuple(segment) for segment in transcript.segments]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def whisper(source, tmp_path_factory):
    path = converters.convert(source, tmp_path_factory.mktemp("bundle") / "whisper.litertlm", quantize="none")
    with edge.Engine(path, threads=1) as engine:
        yield engine


@pytest.fixture
def heard(monkeypatch):
    """The samples that each run of the encoder is given."""
    real, waveforms = WhisperEncoder.encode, []
    monkeypatch.setattr(
        WhisperEncoder, "encode", lambda self, waveform: waveforms.append(waveform) or real(self, waveform)
    )
    return waveforms


@pytest.fixture
def attempts(monkeypatch):
    """The prompt, the temperature and the reading of each pass of the decoder over a window."""
    real, seen = Window.attempt, []

    def attempt(self, prompt, options):
        seen.append((list(prompt), options.temperature, real(self, prompt, options)))
        return seen[-1][2]

    monkeypatch.setattr(Window, "attempt", attempt)
    return seen


@pytest.fixture
def wav(tmp_path):
    soundfile.write(tmp_path / "clip.wav", sound(3), RATE)
    return tmp_path / "clip.wav"


# Against transformers


@pytest.mark.parametrize("bins", [80, 128])
@pytest.mark.parametrize("seconds", [0, 0.7, 2])
def test_mel_features_are_those_of_transformers(whisper, bins, seconds):
    waveform = np.pad(sound(seconds), (0, round((WINDOW_S - seconds) * RATE)))
    extractor = transformers.WhisperFeatureExtractor(bins, chunk_length=WINDOW_S)
    expected = extractor(sound(seconds), sampling_rate=RATE).input_features[0]
    assert_close(log_mel(dataclasses.replace(whisper._model.transcription.mel, bins=bins), waveform).T, expected)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        ({"num_mel_bins": 128, "tie_word_embeddings": False, "activation_function": "silu"}, {}),
        ({"scale_embedding": True}, {"separate_embedder": True}),
    ],
    ids=str,
)
def test_encoder_outputs_and_logits_are_those_of_transformers(tmp_path, load, settings, options):
    folder, waveform = save_whisper(tmp_path / "whisper", **settings), sound(1.5)
    ids = [START, *np.random.default_rng(0).integers(VOCABULARY, size=CONTEXT - 1).tolist()]
    torch_model, features = reference(folder, waveform)
    with torch.no_grad():
        expected = torch_model(features, decoder_input_ids=torch.tensor([ids]), use_cache=True)

    model = load(folder, **options)._model
    encoded = WhisperEncoder(model, model.transcription).encode(waveform)
    assert len(encoded) == 2 * torch_model.config.decoder_layers
    for index, layer in enumerate(expected.past_key_values.cross_attention_cache.layers):
        keys, values = names.cross_pair(index)
        assert_close(encoded[keys], layer.keys)
        assert_close(encoded[values], layer.values.mT)
    executor = Executor(model.decoder, encoded)
    executor.prefill(ids[:20])
    logits = [*next(executor.logits(ids[20:50])).copy(), *(executor.decode(token).copy() for token in ids[50:])]
    assert_close(np.array(logits), expected.logits[0, 20:])


def test_the_rules_forbid_what_those_of_transformers_do(source, whisper):
    config, random, kinds = transformers.GenerationConfig.from_pretrained(source), np.random.default_rng(0), set()
    expected_rules = transformers.LogitsProcessorList(
        [
            transformers.SuppressTokensAtBeginLogitsProcessor(config.begin_suppress_tokens, 1),
            transformers.SuppressTokensLogitsProcessor(config.suppress_tokens),
            transformers.WhisperTimeStampLogitsProcessor(config, 1),
        ]
    )
    for _ in range(60):
        rules, ids = TimestampRules(whisper._model.transcription), [START]
        while len(ids) < 20 and ids[-1] != END:
            scores = random.normal(0, 2, VOCABULARY).astype(np.float32)
            expected = expected_rules(torch.tensor([ids]), torch.tensor(scores[None]))[0]
            rules.restrict(scores)
            np.testing.assert_array_equal(scores, expected)
            ids.append(int(scores.argmax()))
            rules.accept(ids[-1])
            assert_close(rules.logprobs[-1], expected.log_softmax(0)[ids[-1]])
            kinds.add(tuple(token >= ZERO for token in ids[-2:]))
    assert len(kinds) == 4


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [({}, {"task": "transcribe"}), ({"language": "fr", "translate": True}, {"language": "fr", "task": "translate"})],
    ids=["detected", "translated"],
)
def test_the_prompt_and_greedy_ids_are_those_of_transformers(source, whisper, attempts, seed, ours, theirs):
    model, features = reference(source, sound(2, seed))
    expected = model.generate(features, return_timestamps=True, force_unique_generate_call=True, **theirs)[0].tolist()
    whisper.transcribe(clip(sound(2, seed)), **ours)
    prompt, _, reading = attempts[0]
    assert prompt + reading.tokens + [END] * reading.finished == expected


def test_an_english_only_model_is_prompted_with_no_language_or_task(tmp_path, load, attempts):
    folder = save_whisper(tmp_path / "english", multilingual=False)
    model, features = reference(folder, sound(2))
    expected = model.generate(features, return_timestamps=True, force_unique_generate_call=True)[0].tolist()
    engine = load(folder)
    assert engine.transcribe(clip(sound(2))).language == "en"
    prompt, _, reading = attempts[0]
    assert prompt == [START]
    assert prompt + reading.tokens + [END] * reading.finished == expected
    assert engine.transcribe(clip(sound(1)), language="en") == engine.transcribe(clip(sound(1)))
    with pytest.raises(edge.UsageError, match="knows only English"):
        engine.transcribe(clip(sound(1)), language="de")
    with pytest.raises(edge.UsageError, match="cannot translate"):
        engine.transcribe(clip(sound(1)), translate=True)


# Windows. The first id of each one's script answers the start token: a language, or no speech.


def test_a_phrase_that_a_window_cuts_is_read_again_in_the_next(whisper, script, heard):
    first = says(DE, 0.1, " one", 0.5, 0.6, " two", 1.2, 1.3, " thr", END)
    second = says(FR, 0.1, " three", 1.0, 1.4, END)
    script(first + second + says(FR, 0.4, " boats", 1.0, END))
    transcript = whisper.transcribe(clip(sound(4)))
    assert cues(transcript) == [(0.1, 0.5, "one"), (0.6, 1.2, "two"), (1.3, 2.2, "three"), (2.6, 3.2, "boats")]
    assert (transcript.text, transcript.language) == ("one two three boats", "de")
    for waveform, start in zip(heard, (0, 19_200, 35_200), strict=True):
        np.testing.assert_array_equal(waveform, sound(4)[start : start + WINDOW_S * RATE])


def test_an_only_phrase_with_no_end_lasts_to_the_end_of_its_window(whisper, script):
    script(says(EN, 0.5, " one", END, EN, 0.0, " two", END))
    assert cues(whisper.transcribe(clip(sound(3)))) == [(0.5, 2.0, "one"), (2.0, 3.0, "two")]


def test_times_past_the_end_of_the_clip_are_brought_back_to_it(whisper, script):
    script(says(EN, 0.0, " one", 1.5, 1.6, " two", 2.0, END))
    assert cues(whisper.transcribe(clip(sound(1.0006)))) == [(0.0, 1.0, "one"), (1.0, 1.0, "two")]


def test_a_segment_is_one_line_with_no_control_tokens_and_no_added_spaces(whisper, script):
    script(says(EN, 0.0, "日本", FR, 0.5, 0.5, "語\n\nx", 1.0, 1.0, " ", 1.5, END))
    transcript = whisper.transcribe(clip(sound(2)))
    assert cues(transcript) == [(0.0, 0.5, "日本"), (0.5, 1.0, "語 x")]
    assert transcript.text == "日本語 x"


def test_the_language_comes_from_the_first_window_with_words(whisper, script, attempts):
    script(says(FR, 0.0, END, DE, 0.0, " one", 1.0, END, EN, 0.0, " two", 1.0, END))
    assert whisper.transcribe(clip(sound(6))).language == "de"
    assert [prompt for prompt, _, _ in attempts] == [[START, language, TRANSCRIBE] for language in (FR, DE, DE)]


def test_a_full_context_loses_no_phrase_silently(whisper, script, caplog):
    with edge.Engine(whisper.path, threads=1, context=6) as engine:
        script(says(EN, 0.0, "x", 0.5) + says(EN, 0.0, "y", 1.0) + says(EN, 0.0, "z", END))
        assert engine.transcribe(clip(sound(2))).text == "xyz"
        assert not caplog.text
        overflow = says(EN, 0.0, "x", "y")
        script(overflow + says(EN, 0.0, "x", END) + says(EN, 0.0, "y", END))
        (_, cut, first), second = cues(engine.transcribe(clip(sound(2))))
        assert (first, second) == ("x", (cut, 2.0, "y"))
        assert cut % 0.4 == pytest.approx(0.2, abs=0.03)  # between two pulses
        assert not caplog.text
        script(overflow)
        assert engine.transcribe(clip(sound(1))).text == "xy"
        assert "was cut off" in caplog.text
    with edge.Engine(whisper.path, context=3) as engine, pytest.raises(edge.ContextError):
        engine.transcribe(clip(sound(2)))


@pytest.mark.parametrize("seconds", [0.3, 1.99, 2, 2.13, 5.5])
def test_segments_are_in_order_and_inside_the_clip_whatever_the_model_says(whisper, seconds):
    audio = edge.Audio(sound(seconds * 22_050 / RATE), sample_rate=22_050)
    transcript = whisper.transcribe(audio)
    times = [0, *(time for start, end, _ in cues(transcript) for time in (start, end)), audio.seconds]
    assert transcript.segments
    assert times == sorted(times)
    assert whisper.transcribe(audio) == transcript


def test_a_long_clip_needs_no_more_working_memory_than_a_short_one(whisper, script):
    def peak(seconds):
        audio = clip(sound(seconds))
        script(says(EN, 0.0, END) * seconds)
        tracemalloc.start()
        try:
            whisper.transcribe(audio)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)
    assert peak(120) < 1.5 * peak(4)


# Silence and loops


@pytest.mark.parametrize("samples", [[], [0.5], [0.0] * 5 * RATE, [3e-5, -3e-5] * RATE], ids=len)
@pytest.mark.parametrize("rate", [8000, RATE, 44_100])
def test_a_clip_with_nothing_to_hear_runs_no_graph(whisper, heard, samples, rate):
    audio = edge.Audio(np.array(samples, np.float32), sample_rate=rate)
    assert whisper.transcribe(audio) == edge.Transcript("", None, ())
    assert whisper.transcribe(audio, language="DE").language == "de"
    assert not heard


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.parametrize("level", [3e-4, 3e-3, 0.2])
def test_steady_noise_runs_no_graph(whisper, heard, kind, level):
    for seed, seconds in enumerate((0.5, 7)):
        assert whisper.transcribe(clip(steady(kind, seconds, level, seed))) == edge.Transcript("", None, ())
    assert not heard


def test_noise_that_starts_swells_and_stops_is_not_speech():
    swelling = steady("pink", 10, 0.01) * np.geomspace(1, 20, 10 * RATE)
    assert active_stretches(np.concatenate([np.zeros(3 * RATE), swelling, np.zeros(3 * RATE)]), RATE) == []


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.parametrize(("gain", "level"), [(1, 0), (0.003, 0), (1, 0.01), (0.01, 1e-3)])
def test_speech_is_found_however_faint_and_in_noise_as_loud(kind, gain, level):
    speech = edge.Audio(ROOT / "assets/speech.flac").waveform(RATE)
    waveform = steady(kind, 25, level)
    waveform[3 * RATE :][: len(speech)] += speech
    waveform[13 * RATE :][: len(speech)] += gain * speech
    found = np.array(active_stretches(waveform, RATE)) / RATE
    assert found == pytest.approx(np.array([[2.7, 8.5], [12.7, 18.5]]), abs=0.2)


@pytest.mark.parametrize("level", [0, 1e-3])
def test_a_long_pause_is_not_part_of_the_segment_after_it(whisper, script, level):
    script(says(EN, 0.3, " one", 1.3, END, EN, 0.3, " two", 1.3, END))
    pause = steady("white", 3.5, level)
    found = cues(whisper.transcribe(clip(pause, sound(1), pause, sound(1), pause)))
    assert [text for _, _, text in found] == ["one", "two"]
    assert [start for start, _, _ in found] == pytest.approx([3.5, 8], abs=0.1)


@pytest.mark.parametrize(
    ("first", "words", "logprob", "repeats", "kept"),
    [
        (NO_SPEECH, 30, -1.1, False, False),
        (NO_SPEECH, 30, -0.9, False, True),
        (NO_SPEECH, 30, -0.1, True, False),
        (NO_SPEECH, 1, -0.7, False, False),
        (NO_SPEECH, 1, -0.3, False, True),
        (EN, 1, -3.0, False, True),
    ],
)
def test_where_the_model_hears_no_speech_only_likely_words_count(
    whisper, script, monkeypatch, first, words, logprob, repeats, kept
):
    script([first])
    reading = Hypothesis(says(0.0, " one" * words, 1.0), True, logprob, 3 if repeats else 1)
    monkeypatch.setattr(Window, "attempt", lambda *_: reading)
    assert bool(whisper.transcribe(clip(sound(2))).text) == kept


def test_a_loop_is_drawn_again_and_the_same_way_each_time(whisper, monkeypatch, attempts):
    (stuck,), others = says("X"), says(*"abcdefghijklmnopqrstuvwxyz")

    def decode(self, token):
        logits = np.full(VOCABULARY, -50, np.float32)
        logits[[EN, ZERO]], logits[[*others, END]], logits[stuck] = -20, 0, 1
        return logits

    monkeypatch.setattr(Executor, "decode", decode)
    transcript = whisper.transcribe(clip(sound(1)))
    (_, cold, looping), *_, (_, warm, drawn) = attempts
    assert (cold, looping.tokens) == (0, [ZERO] + [stuck] * (CONTEXT - 4))
    assert warm > 0
    assert transcript.text == TOKENIZER.decode(drawn.tokens[1:]).strip() != ""
    assert whisper.transcribe(clip(sound(1))) == transcript


@pytest.mark.parametrize(("logprob", "repeats", "text"), [(-0.1, True, "x x"), (-2, False, "x x"), (-0.5, False, "y")])
def test_repeated_words_give_way_only_to_a_likely_draw_that_does_not_repeat(
    whisper, script, monkeypatch, logprob, repeats, text
):
    greedy = Hypothesis(says(0.0, " x x", 1.0), True, -0.1, 3)
    drawn = Hypothesis(says(0.0, " y", 1.0), True, logprob, 3 if repeats else 1)
    script([EN])
    monkeypatch.setattr(Window, "attempt", lambda _, __, options: drawn if options.temperature else greedy)
    assert whisper.transcribe(clip(sound(2))).text == text


# Mistakes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "German"}, "no language 'German'.*de, en, fr"),
        ({"language": ""}, "no language ''"),
        ({"language": 3}, "no language 3"),
        ({"translate": "de"}, "translate must be True or False"),
    ],
)
def test_a_wrong_option_is_named(whisper, options, message):
    with pytest.raises(edge.UsageError, match=message):
        whisper.transcribe(clip(sound(1)), **options)


def test_a_chat_model_does_not_transcribe(engine):
    with pytest.raises(edge.UsageError, match="not a speech recogniser"):
        engine.transcribe(clip(sound(1)))


def test_a_speech_recogniser_warms_up_but_does_not_chat(whisper, heard):
    whisper.warm_up()
    assert heard
    for start in (whisper.conversation, whisper.session):
        with pytest.raises(edge.UsageError, match="only transcribes"):
            start()


def test_a_closed_engine_does_not_transcribe(whisper):
    engine = edge.Engine(whisper.path)
    engine.close()
    with pytest.raises(edge.UsageError, match="closed"):
        engine.transcribe(clip(sound(1)))


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("generation_config.json", {"no_timestamps_token_id": None}, "control tokens"),
        ("generation_config.json", {"lang_to_id": None}, "lang_to_id"),
        ("generation_config.json", {"lang_to_id": {"<|en|>": "1"}}, "lang_to_id"),
        ("generation_config.json", {"suppress_tokens": [VOCABULARY]}, "suppress_tokens"),
        ("generation_config.json", {"no_timestamps_token_id": VOCABULARY - 1}, "no_timestamps_token_id"),
        ("preprocessor_config.json", {"feature_size": 64}, "feature_size"),
    ],
    ids=str,
)
def test_a_checkpoint_that_could_not_transcribe_does_not_convert(source, tmp_path, load, file, changes, message):
    folder = shutil.copytree(source, tmp_path / "whisper")
    edit_json(folder / file, **changes)
    with pytest.raises(edge.CheckpointError, match=message):
        load(folder)


# Formats and the command


def test_srt_numbers_the_cues_and_carries_into_minutes_and_hours():
    segments = edge.Segment(0.0, 59.9996, "Who is there?"), edge.Segment(3725.04, 36_000.0, "Alice!")
    assert edge.Transcript("", "en", segments).srt() == (
        "1\n00:00:00,000 --> 00:01:00,000\nWho is there?\n\n2\n01:02:05,040 --> 10:00:00,000\nAlice!\n\n"
    )


def test_the_command_prints_what_the_api_returns(whisper, wav):
    expected = whisper.transcribe(wav, language="fr", translate=True)
    assert expected != whisper.transcribe(wav, language="fr")
    flags = "--language", "fr", "--translate", "--threads", 1
    assert edge_command("transcribe", whisper.path, wav, *flags)[0] == expected.text + "\n"
    assert edge_json("transcribe", whisper.path, "-", *flags, piped=wav.read_bytes()) == {
        "text": expected.text,
        "language": "fr",
        "segments": [{"start": start, "end": end, "text": text} for start, end, text in cues(expected)],
    }


def test_the_suffix_of_the_output_chooses_the_format_unless_one_is_given(whisper, wav, tmp_path):
    def written(name, *flags):
        assert edge_command("transcribe", whisper.path, wav, "-o", tmp_path / name, "--threads", 1, *flags)[0] == ""
        return (tmp_path / name).read_text(encoding="utf-8")

    expected = whisper.transcribe(wav)
    assert written("out.SRT") == written("out.json", "--format", "srt") == expected.srt()
    assert json.loads(written("out.json"))["text"] == expected.text
    assert written("out.md") == expected.text + "\n"


def test_a_mistake_gives_one_line_and_leaves_the_files_as_they_were(whisper, wav, tmp_path):
    output, cut = tmp_path / "out.txt", tmp_path / "cut.wav"
    output.write_text("earlier\n")
    cut.write_bytes(wav.read_bytes()[:1000])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    mistakes = {
        "cut.wav is damaged": [cut, "-o", output],
        "the clip is empty": ["-", "-o", output],
        "no language 'xx'": [wav, "-o", output, "--language", "xx"],
        "--json cannot go with --format srt": [wav, "--json", "--format", "srt"],
        "is the clip itself": [wav, "-o", wav],
        "home folder in ~nouser": [wav, "-o", "~nouser/out.txt"],
        "it is a folder": [wav, "-o", tmp_path],
    }
    for message, arguments in mistakes.items():
        printed, errors = edge_command("transcribe", whisper.path, *arguments, status=2)
        assert (printed, errors.count("\n")) == ("", 1)
        assert message in errors
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
