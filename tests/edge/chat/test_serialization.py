"""Chats in files."""

import random

import pytest
import safetensors
from safetensors.numpy import load_file, save_file

import converters
import edge
from tests.support.checkpoints import assert_close, edit_json, save_llama
from tests.support.command import edge_json
from tests.support.multimodal import OMNI, all_logprobs, ask, clip, picture
from tests.support.state import SYSTEM, assert_as_fresh


@pytest.fixture
def saved(engine, tmp_path):
    chat = engine.conversation(system=SYSTEM)
    ask(chat, "Who is there? 😀")
    chat.save(tmp_path / "a.chat")
    return chat, tmp_path / "a.chat"


def test_another_process_goes_on_without_prefilling_the_history(engine, saved, tmp_path):
    chat, path = saved
    flags = ["--prompt", "Alice!", "--max-tokens", 3, "--ignore-eos", "--restore", path, "--save", tmp_path / "b.chat"]
    found, reply = edge_json("run", engine.path, *flags), ask(chat, "Alice!")
    assert (found["prompt_ids"], found["token_ids"]) == (reply.prompt_ids, reply.token_ids)
    assert found["stats"]["cached_tokens"] == reply.stats.cached_tokens > len(engine.tokenize(SYSTEM))
    later = engine.restore(tmp_path / "b.chat")
    assert (later.messages, later.position) == (chat.messages, chat.position)


def test_only_the_filled_part_is_stored(saved):
    chat, path = saved
    assert sum(array.nbytes for array in load_file(path).values()) == (chat.position - 1) * 2 * 2 * 2 * 16 * 4


def test_an_empty_chat_can_be_saved(engine, tmp_path):
    engine.conversation().save(tmp_path / "a.chat")
    assert_as_fresh(engine, engine.restore(tmp_path / "a.chat"))


def test_pictures_and_clips_come_back_and_need_no_encoder(load, tmp_path):
    chat = load(OMNI).conversation()
    first = ask(chat, [picture(token_budget=30), "and", 300, clip()])
    chat.save(tmp_path / "a.chat")
    restored = load(OMNI).restore(tmp_path / "a.chat")
    assert restored.messages == chat.messages
    reply = ask(restored, "grass")
    assert (reply.stats.encoder_s, reply.stats.cached_tokens >= len(first.prompt_ids)) == (0, True)
    assert_close(all_logprobs(reply), all_logprobs(ask(chat, "grass")))


@pytest.mark.parametrize("other", [{"seed": 1}, {"rms_norm_eps": 1e-3}], ids=["weights", "setting"])
def test_another_models_file_is_refused_unless_only_its_messages_are_wanted(saved, tmp_path, load, other):
    chat, path = saved
    engine = load(save_llama(tmp_path / "other", **other))
    with pytest.raises(edge.SavedChatError, match=r"another model.*--any-model"):
        engine.restore(path)
    restored = engine.restore(path, any_model=True)
    assert restored.messages == chat.messages
    assert ask(restored, "Alice!").stats.cached_tokens == 0


def test_a_copy_of_the_bundle_is_the_same_model(checkpoint, saved, tmp_path):
    with edge.Engine(converters.convert(checkpoint, tmp_path / "copy.litertlm", quantize="none")) as engine:
        assert ask(engine.restore(saved[1]), "Alice!").stats.cached_tokens > 0


def test_a_chat_outlives_the_reconversion_of_its_checkpoint(editable, tmp_path, home):
    with edge.Engine(editable) as engine:
        ask(chat := engine.conversation(system=SYSTEM), "Who is there?")
        chat.save(tmp_path / "a.chat")
    edit_json(editable / "config.json", rms_norm_eps=1e-3)
    with edge.Engine(editable) as engine:
        restored = engine.restore(tmp_path / "a.chat")
        assert restored.messages == chat.messages
        assert ask(restored, "Alice!").stats.cached_tokens == 0


def test_a_smaller_context_still_opens_it(bundle, saved):
    with edge.Engine(bundle, context=16) as engine:
        assert engine.restore(saved[1]).messages == saved[0].messages


def test_a_file_that_is_cut_or_changed_anywhere_is_refused(engine, saved, tmp_path):
    data, dice, path = saved[1].read_bytes(), random.Random(0), tmp_path / "bad.chat"
    for place in [*range(0, 1500, 7), *dice.sample(range(len(data)), 100)]:
        for damaged in (data[:place], data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(edge.SavedChatError, match=r"bad\.chat"):
                engine.restore(path)


def test_other_files_and_later_versions_are_named(engine, checkpoint, saved, tmp_path):
    with pytest.raises(edge.SavedChatError, match="not a saved chat"):
        engine.restore(checkpoint / "model.safetensors")
    for path in (tmp_path / "missing.chat", tmp_path):
        with pytest.raises(edge.SavedChatError, match="cannot read"):
            engine.restore(path)
    with safetensors.safe_open(saved[1], "numpy") as file:
        save_file(load_file(saved[1]), tmp_path / "new.chat", file.metadata() | {"version": "2"})
    with pytest.raises(edge.SavedChatError, match=r"version 2.*upgrade"):
        engine.restore(tmp_path / "new.chat")


def test_a_save_that_fails_loses_nothing(engine, saved, tmp_path):
    chat, path = saved
    before = path.read_bytes()
    with pytest.raises(edge.UsageError, match="cannot be saved as JSON"):
        engine.conversation(messages=[{"role": "user", "content": "a", "note": object()}]).save(path)
    with pytest.raises(edge.UsageError, match="the model's bundle"):
        chat.save(engine.path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])
