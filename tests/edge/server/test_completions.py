"""Plain completions and transcriptions through OpenAI's client."""

import io
import zlib

import numpy as np
import openai
import pytest
import soundfile
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES

import edge
from edge.bundle.languages import NAMES
from edge.decoding.scheduler import Scheduler
from edge.server.routes.transcriptions import _vtt
from tests.support.checkpoints import save_llama
from tests.support.server_requests import wav
from tests.support.whisper import DE, EN, END, RATE, says

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client calls completions so

TEXT = "The ferry leaves the island at seven, and Alice counts the boats. " * 5
DRAWN = {"max_tokens": 6, "temperature": 1.5}


def test_each_form_of_prompt_gets_the_text_of_the_library(server, engine):
    ids, expected = engine.tokenize("Alice"), engine.session().generate("Alice", max_tokens=16)
    for prompt in ("Alice", ["Alice"], ids, [ids]):
        got = server.complete(prompt)
        assert [(choice.text, choice.finish_reason) for choice in got.choices] == [(expected.text, "length")]
        assert (got.usage.prompt_tokens, got.usage.completion_tokens) == (len(ids), 16)


def test_several_prompts_with_several_choices_whole_and_streamed(server, engine):
    prompts, fields = ["Alice", "The ferry"], {"n": 2, "seed": 5, "echo": True, **DRAWN}
    expected = [text + engine.session().generate(text, seed=seed, **DRAWN).text for text in prompts for seed in (5, 6)]
    whole = server.complete(prompts, **fields)
    assert [choice.text for choice in whole.choices] == expected

    lenient = server.client.with_options()
    lenient._strict_response_validation = False  # its type for these chunks has no place for a null finish_reason
    *chunks, last = lenient.completions.create(
        model="any", prompt=prompts, stream=True, stream_options={"include_usage": True}, **fields
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert ["".join(one.text for one in choices if one.index == index) for index in range(4)] == expected
    assert sorted(one.index for one in choices if one.finish_reason) == [0, 1, 2, 3]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_the_prompts_of_one_request_share_their_steps(server, engine, monkeypatch):
    prompts, fields = [f"Boat {number}" for number in range(10)], {"max_tokens": 24, "ignore_eos": True}
    expected = [engine.session().generate(prompt, **fields).text for prompt in prompts]
    sizes = []
    real = Scheduler._step
    monkeypatch.setattr(Scheduler, "_step", lambda self, running: sizes.append(len(running)) or real(self, running))
    got = server.complete(prompts, extra_body=fields)
    assert [(choice.index, choice.text) for choice in got.choices] == list(enumerate(expected))
    assert 1 < max(sizes) <= 8


def test_a_client_that_leaves_stops_all_of_its_prompts(server, gate, calls):
    connection = server.begin("/v1/completions", {"prompt": ["Alice"] * 20, "max_tokens": 200, "min_tokens": 200})
    assert gate.reached.wait(60)
    connection.close()
    server.wait_for_hang_up()
    gate.open.set()
    server.wait_for(running=0)
    assert len(calls) < 20


def test_echo_with_logprobs_scores_the_prompt_as_transformers_does(server, engine, checkpoint):
    ids = engine.tokenize(TEXT) + engine.session().generate(TEXT, max_tokens=3).token_ids
    with torch.no_grad():
        rows = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)(torch.tensor([ids])).logits[0, :-1]
    rows, fields = rows.log_softmax(-1), {"prompt": TEXT, "echo": True, "logprobs": 1}
    got = server.request("/v1/completions", fields | {"max_tokens": 3})[1]["choices"][0]["logprobs"]
    assert len(ids) > 64
    assert (got["token_logprobs"][0], got["top_logprobs"][0]) == (None, None)
    assert got["token_logprobs"][1:] == pytest.approx(rows[range(len(rows)), ids[1:]].tolist(), abs=1e-3)
    assert [max(top.values()) for top in got["top_logprobs"][1:]] == pytest.approx(rows.amax(-1).tolist(), abs=1e-3)
    assert got["text_offset"][-3] == len(TEXT)

    (only,) = server.request("/v1/completions", fields | {"max_tokens": 0})[1]["choices"]
    assert only["text"] == "".join(only["logprobs"]["tokens"]) == TEXT
    assert all(map(TEXT.startswith, only["logprobs"]["tokens"], only["logprobs"]["text_offset"]))


@pytest.mark.parametrize(
    ("prompt", "fields", "cause"),
    [
        ([], {}, "prompt must be"),
        ([1, "a"], {}, "prompt must be"),
        ([9999], {}, "token id 9999"),
        (["a", "x" * 600], {}, "the context holds 512"),
        ("x" * 70_000, {}, "70,000 characters"),
        (["a"] * 17, {"n": 8}, "at most 128"),
        ([[1], []], {}, "a prompt is empty"),
        ("a", {"suffix": "b"}, "suffix is not supported"),
        ("a", {"best_of": 3}, "best_of is not supported"),
    ],
    ids=range(9),
)
def test_a_mistake_is_a_400(server, prompt, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        server.complete(prompt, stream=True, **fields)


def test_a_transcript_in_each_format(serve, whisper, script):
    client = serve(whisper).client

    def transcribed(**fields):
        script(says(DE, 0.0, " one two", 0.5, 0.5, " three", 1.0, END))
        return client.audio.transcriptions.create(model="any", file=wav(1), **fields)

    assert transcribed().text == "one two three"
    assert transcribed(response_format="text") == "one two three\n"
    assert transcribed(response_format="srt").startswith("1\n00:00:00,000 --> 00:00:00,500\none two\n\n2\n")
    assert transcribed(response_format="vtt") == (
        "WEBVTT\n\n1\n00:00:00.000 --> 00:00:00.500\none two\n\n2\n00:00:00.500 --> 00:00:01.000\nthree\n\n"
    )
    verbose = transcribed(response_format="verbose_json")
    assert (verbose.language, verbose.duration) == ("german", 1)
    assert [(one.start, one.end, one.text) for one in verbose.segments] == [(0, 0.5, "one two"), (0.5, 1, "three")]
    assert transcribed(response_format="verbose_json", language="fr").language == "french"
    assert transcribed(response_format="verbose_json", languages=["fr"]).language == "french"
    last = verbose.segments[-1]
    assert (last.id, last.seek, last.tokens, last.temperature) == (1, 0, says(" three"), 0)
    assert last.compression_ratio == len(b" one two three") / len(zlib.compress(b" one two three"))
    assert max(-last.avg_logprob, last.no_speech_prob) < 1e-6  # the script leaves no doubt


def test_languages_have_the_names_that_whisper_gives_them():
    assert NAMES == LANGUAGES


def test_a_silent_clip_has_a_language_that_is_a_string(serve, whisper):
    soundfile.write(file := io.BytesIO(), np.zeros(RATE), RATE, format="WAV")
    got = serve(whisper).client.audio.transcriptions.create(model="any", file=file, response_format="verbose_json")
    assert (got.text, got.language, got.task, got.segments) == ("", "", "transcribe", [])


def test_words_in_subtitles_for_the_web_stay_words():
    words = "1,5 <b> --> 2,5"
    cues = _vtt(edge.Transcript(words, "en", (edge.Segment(0, 1, words),)))
    assert cues.splitlines()[3:5] == ["00:00:00.000 --> 00:00:01.000", "1,5 &lt;b&gt; --&gt; 2,5"]


def test_a_transcript_streams_by_the_window(serve, whisper, script):
    script(says(EN, 0.0, " one", 2.0, END, EN, 0.0, " two", 2.0, END))
    *deltas, done = serve(whisper).client.audio.transcriptions.create(model="any", file=wav(4), stream=True)
    assert ([event.delta for event in deltas], done.text) == (["one", " two"], "one two")


def test_a_translation_is_the_librarys(serve, whisper):
    expected = whisper.transcribe(wav(1)[1], translate=True).text
    assert expected != whisper.transcribe(wav(1)[1]).text
    assert serve(whisper).client.audio.translations.create(model="any", file=wav(1)).text == expected
    raw = serve(whisper).client.audio.translations.with_raw_response
    verbose = raw.create(model="any", file=wav(1), response_format="verbose_json").http_response.json()
    assert (verbose["text"], verbose["language"], verbose["task"]) == (expected, "english", "translate")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"file": ("clip.wav", b"words")}, "the clip"),
        ({"language": "xx"}, "no language"),
        ({"response_format": "diarized_json"}, "must be one of"),
        ({"timestamp_granularities": ["word"]}, "not for words"),
        ({"extra_body": {"timestamp_granularities": "word"}}, "not for words"),
        ({"include": ["logprobs"]}, "include is not supported"),
        ({"known_speaker_names": ["Alice"]}, "not told apart"),
        ({"languages": ["de", "fr"]}, "several languages"),
        ({"stream": True, "response_format": "srt"}, "cannot be srt"),
        ({"extra_body": {"stream": "yes"}}, "stream must be one of"),
    ],
)
def test_a_mistake_in_a_transcription_is_a_400(serve, whisper, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        serve(whisper).client.audio.transcriptions.create(**{"model": "any", "file": wav(1)} | fields)


def test_a_file_must_be_uploaded_and_not_named(serve, whisper, tmp_path):
    (path := tmp_path / "clip.wav").write_bytes(wav(1)[1])
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    status, body = serve(whisper).request("/v1/audio/transcriptions", f"file={path}", form)
    assert (status, body["error"]["param"]) == (400, "file")


def test_a_model_that_cannot_do_a_routes_job_says_so(serve, server, whisper, load, tmp_path):
    base = serve(load(save_llama(tmp_path / "base", text={"template": None})))
    assert base.complete("Alice", max_tokens=2).usage.completion_tokens == 2
    for ask, cause in [
        (base.chat, "for chat, and org/tiny is one for completion:"),
        (serve(whisper).chat, "for chat, and org/tiny is one for transcription"),
        (lambda: serve(whisper).complete("a"), "for completion,"),
        (lambda: server.client.audio.transcriptions.create(model="any", file=wav(1)), "for transcription,"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            ask()


def test_max_context_ends_a_reply_and_refuses_any_prompt_before_a_stream_begins(server):
    got = server.complete([9] * 5, extra_body={"max_context": 8, "ignore_eos": True})
    assert (got.usage.total_tokens, got.choices[0].finish_reason) == (8, "length")
    with pytest.raises(openai.BadRequestError, match="raise max_context"):
        server.complete([[9] * 5, [9] * 8], stream=True, extra_body={"max_context": 8})
