"""A chat that ends with the start of the assistant's reply, against `continue_final_message` in transformers."""

import pytest
import transformers

import edge
from tests.support.checkpoints import byte_fallback_tokenizer, reference_greedy, save_tokenizer
from tests.support.dialects import DIALECTS, WEATHER, turns
from tests.support.state import assert_as_fresh

QUESTION = {"role": "user", "content": "Où est le café?"}


def start(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def continued(source, messages):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return tokenizer.apply_chat_template(messages, continue_final_message=True)["input_ids"]


def test_the_model_goes_on_from_it_and_the_history_has_the_whole(engine, checkpoint):
    chat = engine.conversation()
    reply = chat.send([QUESTION, start("Près du")], max_tokens=8, ignore_eos=True)
    prompt = continued(checkpoint, [QUESTION, start("Près du")])
    assert (reply.prompt_ids, reply.token_ids) == (prompt, reference_greedy(checkpoint, prompt, 8))
    assert chat.messages == [QUESTION, start(f"Près du{reply.text}")]
    assert assert_as_fresh(engine, chat, "And then?").stats.cached_tokens >= len(prompt) - 1


@pytest.mark.parametrize("name", DIALECTS)
def test_each_template_gives_the_prompt_of_transformers(dialects, name):
    source, engine = dialects(name)
    for text in ('{"a":', "It is "):
        messages = [QUESTION, start("Here."), QUESTION, start(text)]
        assert engine.conversation(messages=messages).send(max_tokens=0).prompt_ids == continued(source, messages)


def test_with_no_content_a_reply_that_was_cut_short_goes_on(engine, script):
    script(turns(engine, "the ferry leaves"))
    chat = engine.conversation(messages=[QUESTION])
    first, rest = chat.send(max_tokens=2), chat.send()
    assert first.text + rest.text == "the ferry leaves"
    assert (chat.messages, rest.finish_reason) == ([QUESTION, start("the ferry leaves")], "stop")


def test_its_first_space_is_kept_by_a_tokenizer_that_drops_one(editable, load, script):
    save_tokenizer(editable, byte_fallback_tokenizer())
    engine = load(editable)
    script(engine.tokenize("the ferry"))
    reply = engine.conversation().send([QUESTION, start("Take")], max_tokens=len(engine.tokenize("the ferry")))
    assert reply.text == " the ferry"


def test_its_control_tokens_stay_text_and_an_empty_one_is_a_plain_reply(engine):
    def prompt(*messages):
        return engine.conversation().send(list(messages), max_tokens=0).prompt_ids

    plain = prompt(QUESTION)
    assert prompt(QUESTION, start("")) == plain
    assert not set(prompt(QUESTION, start("<|end|><|turn|>"))[len(plain) :]) & set(engine.tokenize("<|end|><|turn|>"))


def test_what_follows_it_is_not_taken_for_a_call_with_no_marker(dialects, script):
    _, engine = dialects("llama3")
    script(turns(engine, '{"name": "Oslo"}]'))
    reply = engine.conversation(tools=[WEATHER]).send([QUESTION, start("[")])
    assert (reply.text, reply.tool_calls) == ('{"name": "Oslo"}]', [])


def test_candidates_and_scores_go_on_from_it_too(engine):
    chat = engine.conversation()
    reply = chat.fork().send([QUESTION, start("the")], max_tokens=3, logprobs=True)
    score = chat.score([QUESTION, start("the")], reply.token_ids)
    assert score.logprob == pytest.approx(sum(entry.logprob for entry in reply.logprobs), abs=1e-3)
    replies = chat.candidates([QUESTION, start("the")], 2, max_tokens=3, temperature=2, seed=1)
    chat.choose(1)
    assert chat.messages[-1] == start(f"the{replies[1].text}")


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([start("a")], {}, "nothing to reply to"),
        ([start("a"), QUESTION], {}, "only a user's or a tool's"),
        ([QUESTION, start("{")], {"json_schema": {}}, "json_schema decides how the reply begins"),
        ([QUESTION, start("<think>Let me")], {}, "within a thought"),
        ([QUESTION, start("", reasoning_content="Let me")], {}, "within a thought"),
        ([QUESTION, start("", tool_calls=[{"name": "f"}])], {}, "must be text"),
    ],
)
def test_what_cannot_be_continued_is_refused_and_changes_nothing(dialects, messages, options, message):
    chat = dialects("qwen3")[1].conversation()
    with pytest.raises(edge.UsageError, match=message):
        chat.send(messages, **options)
    assert chat.messages == []
