"""LoRA adapters at run time. The converter's tests hold merged weights to PEFT, and here they are the reference."""

import json
import shutil
from unittest.mock import Mock

import pytest
import torch

import edge
from edge.executor import LoraAdapter
from tests.support.checkpoints import BOS, EOS, TEMPLATE, assert_close, byte_level_tokenizer, edit_json, save_tokenizer
from tests.support.command import edge_command, edge_json
from tests.support.families import save_published
from tests.support.lora import IDS, save_adapter
from tests.support.multimodal import all_logprobs, ask
from tests.support.paths import FIXTURES
from tests.support.state import SYSTEM

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def adapters(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    save_adapter(checkpoint, folder / "a")
    save_adapter(checkpoint, folder / "b", r=2, target_modules=["q_proj", "down_proj"], use_rslora=True)
    return folder / "a", folder / "b"


@pytest.mark.parametrize("family", ["Qwen2.5", "Qwen3", "Phi-4-mini", "Granite 4", "Gemma 3", "Gemma 4"])
def test_the_logits_are_those_of_peft(tmp_path, load, family):
    source = FIXTURES / "gemma4-ple/checkpoint" if family == "Gemma 4" else save_published(tmp_path / "source", family)
    expected = save_adapter(source, tmp_path / "adapter")(torch.tensor([IDS])).logits[0].numpy()
    session = load(source, lora_rank=8).session(lora=tmp_path / "adapter")
    session.prefill(IDS[:20])
    assert_close(session.logits(IDS[20:]), expected[20:])


def test_one_prompt_with_each_adapter_in_turn_equals_merged_weights_run_cold(checkpoint, load, adapters):
    engine = load(checkpoint, lora_rank=4)
    cached = []
    for lora in (None, *adapters, None, adapters[0]):
        reply = ask(engine.conversation(system=SYSTEM, lora=lora), "Who is there?")
        cold = ask(load(checkpoint, lora=lora).conversation(system=SYSTEM), "Who is there?")
        assert_close(all_logprobs(reply), all_logprobs(cold))
        cached.append(reply.stats.cached_tokens > 0)
    assert cached == [False, False, False, True, True]


def test_a_chat_switches_and_scales_its_adapter(checkpoint, load, adapters, tmp_path):
    chat = load(checkpoint, lora_rank=4).conversation(system=SYSTEM, lora=adapters[1])
    ask(chat, "Who is there?")
    save_adapter(checkpoint, tmp_path / "half")
    (tmp_path / "half/adapter_model.safetensors").write_bytes((adapters[0] / "adapter_model.safetensors").read_bytes())
    edit_json(tmp_path / "half/adapter_config.json", lora_alpha=4)
    for lora, scale, merged in ((adapters[0], 0.5, tmp_path / "half"), (adapters[0], 0, None), (None, 1, None)):
        chat.set_lora(lora, scale)
        cold = ask(load(checkpoint, lora=merged).conversation(messages=chat.messages), "Alice!")
        assert_close(all_logprobs(ask(chat, "Alice!")), all_logprobs(cold))


def test_candidates_forks_and_files_keep_the_adapter(checkpoint, load, adapters, tmp_path):
    engine = load(checkpoint, lora_rank=4)
    chat = engine.conversation(lora=adapters[0])
    options = {"max_tokens": 8, "temperature": 1, "seed": 0}
    merged = load(checkpoint, lora=adapters[0]).conversation()
    found = chat.fork().candidates(SYSTEM, 2, **options)
    expected = merged.candidates(SYSTEM, 2, **options)
    assert [reply.token_ids for reply in found] == [reply.token_ids for reply in expected]
    ask(chat, SYSTEM)
    chat.save(tmp_path / "a.chat")
    with pytest.raises(edge.SavedChatError, match="another adapter"):
        engine.restore(tmp_path / "a.chat", lora=adapters[1])
    restored = engine.restore(tmp_path / "a.chat", lora=adapters[0])
    assert_close(all_logprobs(ask(restored, "Alice!")), all_logprobs(ask(chat, "Alice!")))


def test_a_folder_that_changes_is_read_again(checkpoint, load, tmp_path):
    engine = load(checkpoint, lora_rank=4)
    for alpha in (8, 32):
        expected = save_adapter(checkpoint, tmp_path / "a", lora_alpha=alpha)(torch.tensor([IDS])).logits[0]
        assert_close(engine.session(lora=tmp_path / "a").logits(IDS), expected)


def test_a_folder_is_read_once_however_its_path_is_spelled(checkpoint, load, adapters, monkeypatch):
    engine = load(checkpoint, lora_rank=4)
    reads = Mock(wraps=LoraAdapter.load)
    monkeypatch.setattr(LoraAdapter, "load", reads)
    monkeypatch.chdir(adapters[0].parent)
    for spelling in (adapters[0], f"{adapters[0]}/", "./a", "b/../a"):
        engine.session(lora=spelling)
    assert reads.call_count == 1


def test_an_adapter_that_the_bundle_cannot_take_is_refused_and_the_chat_goes_on(
    checkpoint, engine, load, adapters, tmp_path
):
    with pytest.raises(edge.UsageError, match=r"no inputs for an adapter.*--lora-rank"):
        engine.conversation(lora=adapters[0])
    chat = load(checkpoint, lora_rank=2).conversation(lora=adapters[1])
    before = ask(chat.fork(), "Alice!")
    with pytest.raises(edge.UsageError, match="rank 4, but this bundle takes up to 2"):
        chat.set_lora(adapters[0])
    tables = [{"target_modules": ["lm_head"]}, {"trainable_token_indices": [5]}, {"rows": 450}]
    for settings in ({"use_dora": True}, {"modules_to_save": ["norm"]}, *tables):
        save_adapter(checkpoint, tmp_path / "odd", r=2, **settings)
        with pytest.raises(edge.CheckpointError, match="edge convert --lora"):
            chat.set_lora(tmp_path / "odd")
    assert_close(all_logprobs(ask(chat, "Alice!")), all_logprobs(before))


def test_an_adapter_whose_template_writes_a_token_that_the_bundle_lacks_is_refused_as_it_loads(
    checkpoint, load, adapters, tmp_path
):
    adapter = shutil.copytree(adapters[0], tmp_path / "a")
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens([f"<new{index}>" for index in range(200)])
    save_tokenizer(adapter, tokenizer, "<new199>" + TEMPLATE)
    with pytest.raises(edge.CheckpointError, match=r"<new199>.*edge convert --lora"):
        load(checkpoint, lora_rank=4).conversation(lora=adapter)


def test_the_command_converts_a_checkpoint_for_the_adapters_rank(checkpoint, engine, adapters, home, tmp_path):
    flags = ["--prompt", "Who is there?", "--max-tokens", 8, "--ignore-eos", "--lora", adapters[0]]
    edge_command("convert", checkpoint, "-o", tmp_path / "a.litertlm", "--lora-rank", 4)
    ids = edge_json("run", checkpoint, *flags)["token_ids"]
    assert ids == edge_json("run", tmp_path / "a.litertlm", *flags)["token_ids"]
    assert ids != edge_json("run", tmp_path / "a.litertlm", *flags, "--lora-scale", 0)["token_ids"]
    assert "--lora-rank" in edge_command("run", engine.path, *flags, status=2)[1]


def test_a_chat_that_was_saved_with_an_adapter_asks_for_it(checkpoint, adapters, home, tmp_path):
    flags = ["run", checkpoint, "--prompt", "Alice!", "--max-tokens", 2]
    edge_command(*flags, "--lora", adapters[0], "--save", tmp_path / "a.chat")
    assert "another adapter" in edge_command(*flags, "--restore", tmp_path / "a.chat", status=2)[1]
    edge_command(*flags, "--restore", tmp_path / "a.chat", "--any-model")
    assert edge_command(*flags, "--save", tmp_path, status=2)[0] == ""


@pytest.mark.parametrize("saved", ["template", "settings", "tokenizer"])
def test_an_adapter_chats_with_its_own_template_as_when_it_is_merged(checkpoint, load, tmp_path, script, saved):
    adapter = tmp_path / "a"
    save_adapter(checkpoint, adapter)
    template = "{{ bos_token }}Alice" + TEMPLATE.replace("<|end|>", "<eos>")
    if saved == "template":
        (adapter / "chat_template.jinja").write_text(template)
    elif saved == "settings":
        settings = {"chat_template": template.replace("'<eos>\\n'", "eos_token"), "eos_token": "<eos>"}
        (adapter / "tokenizer_config.json").write_text(json.dumps(settings))
    else:
        tokenizer = byte_level_tokenizer()
        tokenizer.add_tokens(["there?"])
        save_tokenizer(adapter, tokenizer, template)
    base = load(checkpoint, lora_rank=4)
    plain = base.conversation().send("Who is there?", max_tokens=0).prompt_ids
    merged = load(checkpoint, lora=adapter).conversation()
    chat = base.conversation(lora=adapter).fork()
    script([70, 71, EOS] * 4)
    for _ in range(2):
        reply = chat.send("Who is there?")
        assert reply.prompt_ids == merged.send("Who is there?").prompt_ids
        assert reply.prompt_ids[0] == BOS != plain[0]
        assert reply.token_ids == [70, 71]
    chat.reset()
    chat.set_lora(None)
    assert chat.send("Who is there?", max_tokens=0).prompt_ids == plain
