"""Adapters in stock LiteRT-LM. Merged weights in the same runtime are the reference."""

import gc
from pathlib import Path

import pytest

import converters
import edge
from edge.lora import KEPT
from tests.support.agreement import short_reply
from tests.support.litert_lm import in_litert_lm, printable
from tests.support.lora import QUESTIONS, save_strong_adapter, two_turns

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    """Two adapters, and the bundle that each is merged into."""
    folder = tmp_path_factory.mktemp("adapters")
    patterns = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"o_proj": 9}, "use_rslora": True}
    save_strong_adapter(checkpoint, folder / "a")
    save_strong_adapter(checkpoint, folder / "b", r=3, target_modules=["v_proj", "o_proj"], **patterns)
    for name in "ab":
        converters.convert(checkpoint, folder / f"{name}.litertlm", quantize="none", lora=folder / name)
    return folder


@pytest.fixture(scope="module")
def expected(folder, phone):
    """The replies with each adapter merged, and with none."""
    replies = {None: two_turns(phone)}
    for name in "ab":
        with in_litert_lm(folder / f"{name}.litertlm") as merged:
            replies[folder / name] = two_turns(merged)
    assert len({reply for chat in replies.values() for reply in chat}) == 6
    return replies


@pytest.fixture(scope="module")
def adaptable(checkpoint, folder):
    path = converters.convert(checkpoint, folder / "base.litertlm", quantize="none", lora_rank=4)
    with in_litert_lm(path) as engine:
        yield engine


def test_a_chat_that_names_no_adapter_gets_the_base_model_after_one_that_did(adaptable, folder, expected):
    for lora in (None, folder / "a", None, folder / "b"):
        assert two_turns(adaptable, lora=lora) == expected[lora]


def test_chats_that_take_turns_each_keep_their_adapter_and_their_cache(adaptable, expected):
    chats = {lora: adaptable.conversation(lora=lora) for lora in expected}
    for turn, question in enumerate(QUESTIONS):
        streams = {lora: chat.stream(question, **short_reply(adaptable)) for lora, chat in chats.items()}
        for lora, stream in streams.items():
            assert "".join(piece.text for piece in stream) == expected[lora][turn]
            assert bool(stream.reply.stats.cached_tokens) == bool(turn)


def test_a_chat_switches_its_adapter_and_a_fork_keeps_it(adaptable, folder, expected):
    options = short_reply(adaptable)
    chat = adaptable.conversation(lora=folder / "a")
    assert chat.fork().send(QUESTIONS[0], **options).text == expected[folder / "a"][0]
    chat.send(QUESTIONS[0], **options)
    fresh = adaptable.conversation(messages=chat.messages, lora=folder / "b")
    chat.set_lora(folder / "b")
    reply = chat.send(QUESTIONS[1], **options).text
    assert reply == fresh.send(QUESTIONS[1], **options).text
    assert reply != expected[folder / "a"][1]


def test_a_session_takes_a_scaled_adapter_as_edge_lms_runtime_does(adaptable, folder):
    def continuations(engine):
        sessions = (engine.session(lora=folder / "a", lora_scale=scale) for scale in (1, -0.5, 0))
        return [session.generate("Who is there?", max_tokens=8).text for session in sessions]

    with edge.Engine(adaptable.path) as desktop:
        assert list(map(printable, continuations(adaptable))) == list(map(printable, continuations(desktop)))
    assert len(set(continuations(adaptable))) == 3


def test_a_file_is_read_again_when_it_changes(adaptable, folder, expected, tmp_path):
    for lora in (folder / "a", folder / "b", None):
        file = converters.convert_adapter(adaptable.path, lora, tmp_path / "adapter.tflite")
        assert two_turns(adaptable, lora=file) == expected[lora]


def test_a_refused_adapter_leaves_the_chat_as_it_was(adaptable, phone, folder, expected, tmp_path):
    with pytest.raises(edge.UsageError, match=r"no inputs for an adapter.*--lora-rank"):
        phone.conversation(lora=folder / "a")
    chat = adaptable.conversation(lora=folder / "a")
    file = converters.convert_adapter(adaptable.path, folder / "b", tmp_path / "b.tflite")
    file.write_bytes(file.read_bytes()[:4000])
    with pytest.raises(edge.CheckpointError, match="damaged"):
        chat.set_lora(file)
    assert chat.send(QUESTIONS[0], **short_reply(adaptable)).text == expected[folder / "a"][0]


def test_only_the_files_of_recent_adapters_and_of_open_chats_are_kept(adaptable, folder, expected):
    chat = adaptable.conversation(lora=folder / "b")
    for scale in range(2, 14):
        adaptable.conversation(lora=folder / "a", lora_scale=scale)
    gc.collect()
    assert len(list(Path(adaptable._model._folder.name).glob("*.tflite"))) == 1 + KEPT + 1  # the base's comes first
    assert chat.send(QUESTIONS[0], **short_reply(adaptable)).text == expected[folder / "b"][0]


def test_a_worker_that_has_loaded_many_adapters_is_replaced(adaptable, folder, expected, monkeypatch):
    """LiteRT-LM frees none of them."""
    options = short_reply(adaptable)
    chat = adaptable.conversation(lora=folder / "a")
    chat.send(QUESTIONS[0], **options)
    model = adaptable._model
    first_worker = model.process()._child
    monkeypatch.setattr(model.adapters, "loads_per_worker", model._chats_opened + 1)
    two_turns(adaptable)
    assert model.process()._child is first_worker
    assert two_turns(adaptable) == expected[None]
    assert chat.send(QUESTIONS[1], **options).text == expected[folder / "a"][1]
    gc.collect()
    assert first_worker.poll() is not None
