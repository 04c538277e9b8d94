"""Our bundles with pictures and clips in LiteRT-LM."""

import pytest
import soundfile

import edge
from tests.support.gemma4 import CASES, E2B
from tests.support.litert_lm import bare_engine, chat_in_litert_lm, printable
from tests.support.multimodal import RATE, picture, save_gemma3, save_gemma4, save_idefics3, waveform


# From a clip that ends exactly on a hop, as the fixture's does, LiteRT-LM takes one frame more than transformers.
@pytest.mark.parametrize(("folder", "case"), [case for case in CASES if "audio" not in case.values[1]])
def test_the_fixtures_give_the_text_of_transformers(load, folder, case):
    bundle, count = load(folder / "checkpoint").path, len(case["greedy_ids"])
    if "messages" in case:
        content = [folder / part["path"] if "path" in part else part["text"] for part in case["messages"][0]["content"]]
        (text,) = chat_in_litert_lm(bundle, [content], max_tokens=count)
    else:
        with (
            bare_engine(bundle) as engine,
            engine.create_session(apply_prompt_template=False, max_output_tokens=count) as session,
        ):
            session.run_prefill([case["prompt"]])
            text = session.run_decode().texts[0]
    assert text == case["greedy_text"]


def our_reply(engine, content, count):
    media = {".png": edge.Image, ".wav": edge.Audio}
    ours = [part if isinstance(part, str) else media[part.suffix](part) for part in content]
    return engine.conversation().send(ours, max_tokens=count, top_logprobs=2)


def is_clear(reply):
    """Rounded activations magnify the last bits of each runtime's features, so a near tie may go either way."""
    leads = [entry.logprob - min(entry.top.values()) for entry in reply.logprobs]
    return printable(reply.text) and min(leads) > 0.3


def assert_same_reply(engine, content, count=16, **options):
    reply = our_reply(engine, content, count)
    (text,) = chat_in_litert_lm(engine.path, [content], max_tokens=count, **options)
    assert printable(text) == printable(engine.detokenize(reply.token_ids)) != ""


@pytest.mark.parametrize("quantize", ["none", "int8"])
@pytest.mark.parametrize(
    "settings", [E2B, {"text": {"use_bidirectional_attention": "vision"}}], ids=["E2B", "both ways"]
)
def test_gemma4_answers_about_a_picture_and_a_clip(tmp_path, load, settings, quantize):
    picture(108, 84).pixels.save(tmp_path / "a.png")  # a size that neither runtime resamples
    soundfile.write(tmp_path / "a.wav", waveform(2 * RATE + 80), RATE, "FLOAT")
    engine = load(save_gemma4(tmp_path / "source", **settings), quantize=quantize)
    contents = ([tmp_path / "a.png", tmp_path / "a.wav", f"grass {number}"] for number in range(500))
    if quantize == "int8":
        contents = (content for content in contents if is_clear(our_reply(engine, content, 2)))
    assert_same_reply(engine, next(contents), 16 if quantize == "none" else 2, context=512)


def test_gemma3_answers_about_a_picture(tmp_path, load):
    picture(48, 48).pixels.save(tmp_path / "a.png")
    assert_same_reply(load(save_gemma3(tmp_path / "source")), ["Alice", tmp_path / "a.png", "Who is there?"])


def test_idefics3_answers_about_the_one_view_of_a_picture(tmp_path, load):
    picture(32, 32).pixels.save(tmp_path / "a.png")
    engine = load(save_idefics3(tmp_path / "source", size={"longest_edge": 32}))
    assert_same_reply(engine, [tmp_path / "a.png", "Who is there?"])
