"""A Gemma 4 assistant on a GPU, where it reads the decoder's cache in place."""

import litert_lm
import pytest

import converters
import edge
from tests.support.assistants import assert_drafts_as_transformers, learning, save_assistant
from tests.support.command import edge_json
from tests.support.litert_lm import bare_engine
from tests.support.multimodal import OMNI

pytestmark = pytest.mark.gpu

QUESTION = "Who is there?"
REPLY = {"max_tokens": 21, "ignore_eos": True}
DRAFTS = {"speculate": "mtp", "draft_tokens": 4}


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """An assistant that has learnt most of the reply to QUESTION."""
    folder = tmp_path_factory.mktemp("taught")
    with edge.Engine(converters.convert(OMNI, folder / "plain.litertlm", quantize="none"), threads=1) as engine:
        reply = engine.conversation().send(QUESTION, **REPLY)
    return save_assistant(folder / "assistant", train=learning(OMNI, [(reply, {})]))


@pytest.mark.parametrize("clustered", [True, False])
def test_its_drafts_are_those_of_transformers(tmp_path, convert, pair, monkeypatch, clustered):
    assistant = save_assistant(tmp_path / "assistant", use_ordered_embeddings=clustered)
    assert_drafts_as_transformers(pair(convert(OMNI, drafter=assistant))[1], OMNI, assistant, monkeypatch)


def test_they_are_accepted_as_on_the_cpu_and_change_no_reply(taught, convert, pair):
    chats = [engine.conversation() for engine in pair(convert(OMNI, drafter=taught))]
    for turn, least in ((QUESTION, 10), ("And then?", 0)):
        expected, reply = (chat.send(turn, **DRAFTS, **REPLY) for chat in chats)
        assert (reply.token_ids, reply.stats.accepted_lengths) == (expected.token_ids, expected.stats.accepted_lengths)
        assert reply.stats.accepted_tokens >= least


@pytest.mark.parametrize(("quantize", "precision"), [("int8", "fp32"), ("none", "fp16")])
def test_they_are_accepted_with_fewer_bits(taught, convert, pair, quantize, precision):
    _, gpu = pair(convert(OMNI, drafter=taught, quantize=quantize, activation_data_type=precision))
    assert gpu.conversation().send(QUESTION, **DRAFTS, **REPLY).stats.accepted_tokens >= 4


def test_litert_lm_cannot_draft_on_a_gpu_and_replies_without_drafts(taught, convert):
    path = convert(OMNI, drafter=taught)
    app = bare_engine(path, backend=litert_lm.Backend.GPU(), enable_speculative_decoding=True)
    with app, app.create_conversation(max_output_tokens=4) as chat, pytest.raises(RuntimeError):
        chat.send_message(QUESTION)
    settings = edge_json("inspect", path)["litert_lm"]["settings"]
    assert settings["enable_speculative_decoding"] == "True on the cpu, False on a gpu"
    with edge.Engine(path, threads=1, max_tokens=2) as desktop:
        expected = desktop.conversation().send(QUESTION).text
    app = bare_engine(path, backend=litert_lm.Backend.GPU(), enable_speculative_decoding=False)
    with app, app.create_conversation(max_output_tokens=2) as chat:
        assert str(chat.send_message(QUESTION)) == expected
