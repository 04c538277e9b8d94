"""For every family, in float, LiteRT-LM's greedy replies are edge-lm's over the three turns of random chats."""

import itertools
import random

import pytest

import converters
import edge
from tests.support.agreement import DIGITS, assert_same_chat, short_reply
from tests.support.assistants import save_assistant
from tests.support.checkpoints import PROSE, SPECIAL, reference, save_llama, save_tokenizer
from tests.support.dialects import DIALECTS, WEATHER, dialect_tokenizer
from tests.support.families import CONFIGS, save_published
from tests.support.gemma4 import E2B
from tests.support.multimodal import OMNI, RATE, clip, picture, save_gemma3, save_gemma4, save_smolvlm
from tests.support.paths import FIXTURES

WORDS = [*PROSE.split(), "Zürich", "世界", "🙂", "\n", '{"a": 1}', *SPECIAL, "<turn|>", "<|image|>", "<start_of_image>"]
SYSTEM_MESSAGES = [None, "Be brief.", '{"persona": "pirate"}', "Say <|end|> née."]


def random_text(draw):
    return " ".join(draw.choices(WORDS, k=draw.randint(1, 12)))


def random_chat(draw, media):
    """Three messages, of which the first has every kind of medium and the others each kind by chance."""
    contents = []
    for turn in range(3):
        parts = [make(draw) for make in media if not turn or draw.random() < 0.5]
        parts.insert(draw.randint(0, len(parts)), random_text(draw))
        contents.append(parts)
    return contents


def assert_agrees_on_random_chats(path, seed, *, count, media=(), tools=(None,), **options):
    draw = random.Random(seed)
    for _ in range(count):
        settings = {"system": draw.choice(SYSTEM_MESSAGES), "tools": draw.choice(tools)}
        assert_same_chat(path, random_chat(draw, media), **settings, **options)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_text_model(tmp_path, name):
    source = save_published(tmp_path / "source", name, max_position_embeddings=1024)
    save_tokenizer(source, dialect_tokenizer("qwen3"), DIALECTS["qwen3"].template)
    has_switch = "original_max_position_embeddings" in CONFIGS[name]
    separate = len(name) % 2 == 0  # about half of them
    path = converters.convert(source, tmp_path / "b", quantize="none", separate_embedder=separate)
    # Such a chat is past the rotary switch from its first turn only if it shows the tools.
    tools = [[WEATHER]] if has_switch else [None, [WEATHER]]
    assert_agrees_on_random_chats(path, name, count=2, tools=tools, context=1024)


def pictures(width, height):
    """Of a size that neither runtime resamples, since each has a filter of its own."""
    return lambda draw: picture(width, height, seed=draw.randrange(1000))


def clips(draw):
    """From a clip that ends exactly on a step of 160 samples, LiteRT-LM takes one frame more."""
    return clip(RATE // 4 + 160 * draw.randrange(50) + 80, seed=draw.randrange(1000))


BOTH_WAYS = {"text": {"use_bidirectional_attention": "vision", "max_position_embeddings": 2048}}
MULTIMODAL = {
    "Gemma 3": (save_gemma3, [pictures(48, 48)], ""),
    "Gemma 4": (lambda folder: save_gemma4(folder, **E2B), [pictures(108, 84), clips], ""),
    "Gemma 4, both ways": (lambda folder: save_gemma4(folder, **BOTH_WAYS), [pictures(108, 84), clips], ""),
    "Gemma 4, text": (lambda _: FIXTURES / "gemma4-ple/checkpoint", [], ""),
    # Its template has a space before a finished reply, which a trained model writes itself.
    "Idefics3": (save_smolvlm, [pictures(96, 96)], " "),
}


@pytest.mark.parametrize("name", MULTIMODAL)
def test_a_model_with_encoders(tmp_path, name):
    save, media, opening = MULTIMODAL[name]
    path = converters.convert(save(tmp_path / "source"), tmp_path / "b", quantize="none", context=2048)
    assert_agrees_on_random_chats(path, name, count=4, media=media, opening=opening)


def test_a_bundle_with_dynamic_shapes(tmp_path):
    path = converters.convert(OMNI, tmp_path / "b", quantize="none", context=2048, dynamic=True)
    assert_agrees_on_random_chats(path, "dynamic", count=2, media=[pictures(108, 84), clips])


def test_a_bundle_with_an_assistant(tmp_path):
    assistant = save_assistant(tmp_path / "assistant")
    path = converters.convert(OMNI, tmp_path / "b", quantize="none", context=2048, drafter=assistant)
    assert_agrees_on_random_chats(path, "assistant", count=1, media=[pictures(108, 84)])  # a grammar stops the drafts
    with edge.Engine(path, threads=1) as desktop, edge.Engine(path, runtime="litert-lm", threads=1) as phone:
        until_it_stops = short_reply(desktop) | {"regex": None, "frequency_penalty": 0.3, "speculate": "mtp"}
        ours, theirs = desktop.conversation(), phone.conversation()
        for content in random_chat(random.Random(0), [pictures(108, 84)]):
            assert theirs.send(content, **until_it_stops).text == ours.send(content, **until_it_stops).text
            assert theirs.position == ours.position


@pytest.mark.parametrize("name", ["qwen3", "gemma4"])
def test_a_chat_goes_on_alike_from_a_tools_result(tmp_path, name):
    """Gemma 4 ends a call with another token than a reply. With an embedder, LiteRT-LM feeds zeros for both."""
    call, stop = {
        "qwen3": ('<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>', "<|end|>"),
        "gemma4": ('<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>', "<|tool_response>"),
    }[name]
    calls = [call, call.replace("Oslo", "Rome")]  # each is one token
    tokenizer = dialect_tokenizer(name, calls)
    oslo, rome, stop_id = map(tokenizer.token_to_id, [*calls, stop])
    source = save_llama(tmp_path / "source", vocab_size=512, max_position_embeddings=1024)
    model = reference(source)
    head = model.lm_head.weight.data
    head[stop_id], head[rome] = 0, -head[oslo]  # so one of the two calls is always likelier than the stop
    model.save_pretrained(source)
    save_tokenizer(source, tokenizer, DIALECTS[name].template)
    path = converters.convert(source, tmp_path / "b", quantize="none", separate_embedder=True)
    with edge.Engine(path, threads=1) as desktop, edge.Engine(path, runtime="litert-lm", threads=1) as phone:
        compared = 0
        for number, token in itertools.product(range(3), (oslo, rome)):
            calling = {"suppress_tokens": set(range(512)) - {token, stop_id}, "no_repeat_ngram_size": 1}
            theirs = phone.conversation(tools=[WEATHER])
            first = theirs.send(f"Rain in {number}?", **calling)
            if first.tool_calls:
                ours = desktop.conversation(messages=theirs.messages, tools=[WEATHER])
                result = {"role": "tool", "content": f"grå {stop}"}
                digits = {"max_tokens": 12, "suppress_tokens": set(range(512)) - set(desktop.tokenize(DIGITS))}
                found = theirs.send(result, **digits)
                added = [stop_id, *found.prompt_ids]
                assert ours.send(result, max_tokens=0).prompt_ids[-len(added) :] == added
                # A chat would spell the call out again, and this model wrote it as one token.
                assert found.text == desktop.session().generate([*first.prompt_ids, token, *added], **digits).text
                compared += 1
        assert compared == 3
