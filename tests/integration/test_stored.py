"""What users stored with a release opens whole in every later one. Never write these fixtures again."""

import json

import pytest
from safetensors.numpy import load_file

import edge
from edge.speech.window import Window
from tests.support import hub
from tests.support.checkpoints import assert_close, mean_kl
from tests.support.command import edge_json
from tests.support.multimodal import all_logprobs, ask
from tests.support.paths import FIXTURES
from tests.support.state import assert_as_fresh

STORED = FIXTURES / "format-1"
EXPECTED = load_file(STORED / "expected.safetensors")
FORMAT_2 = STORED.with_name("format-2")
EXPECTED_2 = json.loads((FORMAT_2 / "expected.json").read_text())
FORMAT_3 = STORED.with_name("format-3")
EXPECTED_3 = json.loads((FORMAT_3 / "expected.json").read_text())
FORMAT_4 = STORED.with_name("format-4")
EXPECTED_4 = load_file(FORMAT_4 / "expected.safetensors")
PICTURE, CLIP = edge.Image(FIXTURES / "gemma4-omni/image.png"), edge.Audio(FIXTURES / "gemma4-omni/audio.wav")


def stored(name):
    return edge.Engine(STORED / f"{name}.litertlm", prefix_cache_mb=0)


@pytest.mark.parametrize(
    ("name", "adapted"), [("int8-eagle", False), ("int4-adaptable", False), ("int4-adaptable", True)]
)
def test_a_quantised_bundle_gives_the_logits_that_it_gave(name, adapted):
    with stored(name) as engine:
        logits = engine.session(lora=STORED / "adapter" if adapted else None).logits(EXPECTED["ids"].tolist())
    assert mean_kl(EXPECTED[name + ".adapted" * adapted], logits) < 0.005  # processors round activations differently


@pytest.mark.parametrize(("name", "media"), [("gemma4", [PICTURE, CLIP]), ("idefics3", [PICTURE])])
def test_a_bundle_with_encoders_gives_its_reply(name, media):
    with stored(name) as engine:
        reply = ask(engine.conversation(), [*media, "the town"])
    assert reply.prompt_ids == EXPECTED[f"{name}.prompt"].tolist()
    assert_close(all_logprobs(reply), EXPECTED[name])


@pytest.mark.parametrize(("name", "drafter"), [("int8-eagle", "eagle"), ("gemma4", "mtp"), ("gemma4", None)])
def test_its_drafter_and_its_batch_still_run(name, drafter):
    options = {"max_tokens": 12, "ignore_eos": True}
    with stored(name) as engine:
        plain = engine.session().generate("the town", speculate="off", **options)
        if drafter:
            reply = engine.session().generate("the town", speculate=drafter, draft_tokens=3, **options)
            assert reply.stats.drafted_tokens > 0
        else:
            reply = engine.session().candidates("the town", 2, **options)[1]
    assert reply.token_ids == plain.token_ids


def test_a_bundle_keeps_its_generation_settings_and_its_checksums():
    path = FORMAT_2 / "settings.litertlm"
    with edge.Engine(path) as engine:
        assert engine.session().generate(EXPECTED_2["prompt"]).token_ids == EXPECTED_2["reply"]
    assert edge_json("inspect", path, "--verify")["checksums"] == "verified"


def test_a_bundle_keeps_its_budget_for_a_picture():
    with edge.Engine(FORMAT_3 / "tiles.litertlm") as engine:
        reply = ask(engine.conversation(), [PICTURE, "the town"], 6)
    assert {"prompt": reply.prompt_ids, "reply": reply.token_ids} == EXPECTED_3["tiles"]


def test_a_bundle_keeps_its_context_past_the_rotary_switch():
    expected = EXPECTED_3["switch"]
    with edge.Engine(FORMAT_3 / "switch.litertlm", max_tokens=6, ignore_eos=True) as engine:
        assert (engine.context, engine.session().generate(expected["prompt"]).token_ids) == (128, expected["reply"])


def test_a_bundle_keeps_its_source_its_system_message_and_its_adapter():
    path = FORMAT_4 / "system.litertlm"
    source = edge.inspect(path, verify=True).source
    assert (source.id, source.revision, source.license) == (hub.MODEL, hub.OLD, "apache-2.0")
    prompt = EXPECTED_4["prompt"].tolist()
    with edge.Engine(path) as engine:
        assert engine.conversation().send("Who is there?", max_tokens=1).prompt_ids == prompt
        assert_close(engine.session().logits(prompt), EXPECTED_4["base"])
        assert_close(engine.session(lora=FORMAT_4 / "adapter.tflite").logits(prompt), EXPECTED_4["adapted"])


@pytest.mark.parametrize(
    ("folder", "expected"), [(STORED, EXPECTED["whisper"].tolist()), (FORMAT_2, EXPECTED_2["whisper"])], ids=["1", "2"]
)
def test_a_speech_recogniser_reads_its_tokens(monkeypatch, folder, expected):
    real, read = Window.attempt, []

    def attempt(self, prompt, options):
        read.append([*prompt, *(reading := real(self, prompt, options)).tokens])
        return reading

    monkeypatch.setattr(Window, "attempt", attempt)
    with edge.Engine(folder / "whisper.litertlm") as engine:
        engine.transcribe(CLIP)
    assert read[0] in (expected, expected[:-1])  # the end token is left out


@pytest.mark.parametrize(
    ("bundle", "file"),
    [(STORED / "gemma4.litertlm", "gemma4.chat"), (FIXTURES / "gemma4-omni/model.litertlm", "exported.chat")],
    ids=["ours", "exported"],
)
def test_a_saved_chat_goes_on_from_its_cache(bundle, file):
    with edge.Engine(bundle, prefix_cache_mb=0) as engine:
        chat = engine.restore(STORED / file)
        assert [part["type"] for part in chat.messages[0]["content"]] == ["image", "audio", "text"]
        assert assert_as_fresh(engine, chat, "the town").stats.cached_tokens > 20
