"""What a bundle makes up for in LiteRT-LM also works on its GPU backend."""

import pytest

import edge
from tests.support.agreement import DIGITS
from tests.support.litert_lm import in_litert_lm
from tests.support.multimodal import OMNI, picture, save_idefics3

pytestmark = pytest.mark.gpu


def test_the_encoder_cuts_the_same_tiles(tmp_path, convert):
    path = convert(save_idefics3(tmp_path / "source"), context=512)
    found = []
    for backend in ("cpu", "gpu"):
        with in_litert_lm(path, vision_backend=backend, regex="[0-9]{16}") as engine:
            replies = [engine.conversation().send([picture(*size), "Who?"]) for size in [(96, 96), (50, 160)]]
        found.append([(reply.text, reply.stats.prefill_tokens) for reply in replies])
    assert found[0] == found[1]


def test_a_second_turn_reads_the_token_that_ended_the_first(convert):
    """Each reply is the end token alone, and only the last chat's first token is free."""
    path = convert(OMNI)
    with edge.Engine(path, threads=1) as desktop, in_litert_lm(path, backend="gpu") as phone:
        every_token = set(range(desktop.vocabulary_size))
        ending = {"suppress_tokens": every_token - set(desktop.tokenize("<turn|>"))}
        one_digit = {"suppress_tokens": every_token - set(desktop.tokenize(DIGITS)), "max_tokens": 1}

        def last_reply(engine, question):
            chat = engine.conversation()
            chat.send(question, **ending)
            return chat.send("", **one_digit).text

        ours, theirs = ([last_reply(engine, "?" * count) for count in range(1, 13)] for engine in (desktop, phone))
    assert ours == theirs
    assert len(set(ours)) > 1
