"""A file's vocabulary gives the ids that llama.cpp gave for it."""

import json

import pytest

from converters.chat import read_chat
from converters.sources.gguf.pre_tokenizers import PRE_TOKENIZERS
from converters.sources.opening import open_checkpoint
from converters.sources.tokenizer import load_tokenizer
from tests.support.checkpoints import BOS, END, EOS, TEMPLATE, TURN
from tests.support.gguf_files import RECORDED, recorded_tokenizer


@pytest.mark.parametrize("name", [*PRE_TOKENIZERS, "Llama 2", "Gemma 3", "Phi-3", "Gemma 4"])
def test_the_ids_are_those_of_llama_cpp(save_gguf, name):
    checkpoint = open_checkpoint(save_gguf(metadata=recorded_tokenizer(name)))
    tokenizer = load_tokenizer(json.loads(read_chat(checkpoint).tokenizer.serialized()))
    assert [tokenizer.encode(text).ids for text in RECORDED["texts"]] == RECORDED["cases"][name]["ids"]
    for text in RECORDED["texts"][:6]:
        if "\n\n" not in text:  # after that added token, Llama 2's tokenizer writes a space
            assert tokenizer.decode(tokenizer.encode(text).ids) == text


def test_end_tokens_are_known_by_key_and_by_spelling(save_gguf):
    checkpoint = open_checkpoint(save_gguf(metadata={"tokenizer.ggml.eot_token_id": TURN}))
    assert read_chat(checkpoint).stop_tokens == [EOS, TURN, END]


@pytest.mark.parametrize("template", [TEMPLATE, "{{ bos_token }}" + TEMPLATE], ids=["without", "with"])
def test_a_prompt_has_the_start_token_once_whether_or_not_the_template_writes_it(save_gguf, template):
    metadata = {"tokenizer.ggml.add_bos_token": True, "tokenizer.chat_template": template}
    chat = read_chat(open_checkpoint(save_gguf(metadata=metadata)))
    assert chat.start_token == BOS
    assert chat.template.render([{"role": "user", "content": "Hi"}]).startswith("<bos><|turn|>user")


def test_the_template_for_tools_serves_chats_with_tools(save_gguf):
    metadata = {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "Tools! " + TEMPLATE}
    template = read_chat(open_checkpoint(save_gguf(metadata=metadata))).template
    messages = [{"role": "user", "content": "Hi"}]
    assert template.render(messages).startswith("<|turn|>")
    assert template.render(messages, tools=[{"type": "function", "function": {"name": "f"}}]).startswith("Tools!")


def test_a_file_that_was_made_from_tokenizer_json_alone_gives_the_ids_of_one_with_scores(save_gguf):
    metadata = recorded_tokenizer("Llama 2") | {"tokenizer.ggml.metaspace.prepend_scheme": "first"}
    metadata["tokenizer.ggml.scores"] = [-1000.0] * len(metadata["tokenizer.ggml.tokens"])
    checkpoint = open_checkpoint(save_gguf(metadata=metadata))
    tokenizer = load_tokenizer(checkpoint.json("tokenizer.json"))
    assert [tokenizer.encode(text).ids for text in RECORDED["texts"]] == RECORDED["cases"]["Llama 2"]["ids"]
    assert checkpoint._documents.unread() == []


def test_a_fine_tune_with_an_end_token_of_its_own_still_ends_at_the_base_models(save_gguf):
    metadata = recorded_tokenizer("Llama 2")
    tokens = metadata["tokenizer.ggml.tokens"]
    metadata["tokenizer.ggml.eos_token_id"] = tokens.index("<|end|>")
    assert tokens.index("</s>") in read_chat(open_checkpoint(save_gguf(metadata=metadata))).stop_tokens
