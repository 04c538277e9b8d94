"""The settings that a Whisper checkpoint saves for `generate`, against transformers."""

import shutil

import pytest
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

import converters
import edge
from edge.bundle import languages
from edge.speech.window import Window
from tests.support.checkpoints import edit_json
from tests.support.whisper import (
    DE,
    EN,
    END,
    FR,
    NO_TIMESTAMPS,
    TRANSCRIBE,
    TRANSLATE,
    clip,
    reference,
    save_whisper,
    says,
    sound,
)

PUBLISHED = {"forced_decoder_ids": [[1, None], [2, TRANSCRIBE]], "return_timestamps": False}
GERMAN_TO_ENGLISH = [[1, DE], [2, TRANSLATE], [3, NO_TIMESTAMPS]]


class FirstReading(Exception):
    """Carries the ids of the first pass over the first window, and ends the work there."""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture
def saved(source, tmp_path):
    def saved(generation, config=None):
        folder = shutil.copytree(source, tmp_path / "whisper")
        edit_json(folder / "generation_config.json", **PUBLISHED | generation)
        edit_json(folder / "config.json", **config or {})
        return folder

    return saved


@pytest.fixture
def first_ids(monkeypatch):
    real = Window.attempt

    def attempt(self, prompt, options):
        reading = real(self, prompt, options)
        raise FirstReading([*prompt, *reading.tokens] + [END] * reading.finished)

    def first_ids(engine, **choices):
        with pytest.raises(FirstReading) as caught:
            engine.transcribe(clip(sound(2)), **choices)
        return caught.value.args[0]

    monkeypatch.setattr(Window, "attempt", attempt)
    return first_ids


def their_ids(folder, **choices):
    model, features = reference(folder, sound(2))
    return model.generate(features, return_timestamps=True, force_unique_generate_call=True, **choices)[0].tolist()


@pytest.fixture(scope="module")
def plain_ids(source):
    return their_ids(source, task="transcribe")


@pytest.mark.parametrize(
    "generation",
    [
        {"language": "German"},
        {"language": "de", "task": "translate"},
        {"language": ["<|de|>"], "forced_decoder_ids": [[1, FR], [2, TRANSLATE]]},
        {"language": "de", "is_multilingual": False},
        {"task": "translate"},
        {"forced_decoder_ids": GERMAN_TO_ENGLISH},
        {"forced_decoder_ids": [[1, None], [2, TRANSLATE]]},
        {"forced_decoder_ids": [[1, NO_TIMESTAMPS]], "is_multilingual": False},
        {"max_initial_timestamp_index": 0},
        {"repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 2},
        {"max_length": 7},
        {"max_new_tokens": 5},
        {"sequence_bias": [[[says("x")[0]], 20.0]]},
    ],
    ids=str,
)
def test_a_saved_setting_changes_the_ids_as_in_transformers(saved, load, first_ids, plain_ids, generation):
    folder = saved(generation)
    assert first_ids(load(folder)) == their_ids(folder) != plain_ids


def test_saved_sampling_changes_nothing_as_in_transformers(saved, load, first_ids, plain_ids):
    folder = saved({"do_sample": True, "temperature": 1.5, "typical_p": 0.5, "compression_ratio_threshold": 0.1})
    assert first_ids(load(folder)) == their_ids(folder) == plain_ids


@pytest.mark.parametrize("own", [None, PUBLISHED["forced_decoder_ids"]], ids=str)
def test_config_json_forces_ids_only_if_generation_config_does_not(saved, load, first_ids, own):
    folder = saved({"forced_decoder_ids": own}, {"forced_decoder_ids": GERMAN_TO_ENGLISH})
    assert first_ids(load(folder)) == their_ids(folder)


@pytest.mark.parametrize(
    "generation", [{"language": "german", "task": "translate"}, {"forced_decoder_ids": GERMAN_TO_ENGLISH}], ids=str
)
def test_a_caller_overrides_what_is_saved_as_in_transformers(saved, load, first_ids, generation):
    folder = saved(generation)
    engine = load(folder)
    assert first_ids(engine, language="fr") == their_ids(folder, language="fr")
    assert first_ids(engine, translate=False) == their_ids(folder, task="transcribe")


def test_the_names_of_languages_are_those_of_transformers():
    assert languages.CODES == TO_LANGUAGE_CODE


def test_each_of_several_end_tokens_ends_a_window(saved, load, script):
    (other,) = says("x")
    engine = load(saved({"eos_token_id": [other, END]}))
    script(says(EN, 0.0, " one", other, EN, 0.0, " two", 1.0, END))
    assert engine.transcribe(clip(sound(4))).text == "one two"


@pytest.mark.parametrize(("least", "kept"), [(-0.01, False), (-50.0, True)])
def test_saved_thresholds_decide_what_is_silence_as_in_transformers(saved, load, least, kept):
    folder = saved({"no_speech_threshold": 0.0, "logprob_threshold": least, "max_new_tokens": 8})
    model, features = reference(folder, sound(2))
    theirs = model.generate(features, return_timestamps=True, temperature=0.0, logprob_threshold=least)
    assert bool(load(folder).transcribe(clip(sound(2))).text) == bool(theirs.numel()) == kept


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_beams", 5),
        ("condition_on_prev_tokens", True),
        ("language", "dutch"),
        ("task", "summarise"),
        ("forced_decoder_ids", [[1, DE], [2, TRANSCRIBE], [3, 50]]),
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_followed_is_refused_unless_ignored(saved, tmp_path, first_ids, plain_ids, key, value):
    folder = saved({key: value})
    output = tmp_path / "whisper.litertlm"
    with pytest.raises(edge.CheckpointError, match=f"--ignore-setting {key}"):
        converters.convert(folder, output)
    with edge.Engine(converters.convert(folder, output, quantize="none", ignore_settings=[key]), threads=1) as engine:
        assert first_ids(engine) == plain_ids
