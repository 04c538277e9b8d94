"""An EAGLE head on a GPU, where it drafts a chain through signatures of fixed shape."""

import itertools
from array import array

import pytest

import edge
from edge.decoding.options import Options
from edge.executor import Executor
from edge.speculative.eagle import EagleDrafter
from edge.speculative.eagle_head import EagleHead
from tests.support.checkpoints import assert_close, random_ids, reference
from tests.support.eagles import TEXT, random_head, trained_head, trained_model
from tests.support.paths import FIXTURES

pytestmark = pytest.mark.gpu

REPLY = {"max_tokens": 40, "ignore_eos": True}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return folder, trained_model(folder)


@pytest.fixture(scope="module", params=["first", "third"])
def taught(request, teacher, tmp_path_factory):
    """A checkpoint, its trained head, and that head's folder."""
    source, model = teacher
    head = trained_head(model, request.param == "third")
    return source, head, head.save(tmp_path_factory.mktemp(request.param) / "head")


def test_its_drafts_are_those_of_torch(taught, convert, pair):
    source, head, saved = taught
    executor = Executor(pair(convert(source, drafter=saved))[1]._model.decoder)
    drafter, ids = EagleDrafter(EagleHead(executor.decoder)), random_ids(80)
    for length in (2, 5, 80, 70):  # one row, a few more, several calls with a padded last one, and a way back
        executor.advance_to(ids[: length - 1])
        levels = drafter.guesses(executor, array("i", ids[:length]), Options(draft_tokens=3))
        for [guess] in itertools.islice(levels, 3):
            *path, token = guess.path
            chances = head.logits_after(ids[:length], path, None).softmax(0)
            assert_close([guess.confidence, chances[head.token_ids == token].item()], chances.max().item())


@pytest.mark.parametrize("drafts", [{"speculate": "eagle", "draft_tokens": 4}, {"draft_tree": [[0, 0, 0], [1]]}])
def test_they_are_accepted_and_change_no_reply(taught, convert, pair, drafts):
    source, _, saved = taught
    cpu, gpu = pair(convert(source, drafter=saved))
    plain, drafted = cpu.session(), gpu.session()
    for prompt in (TEXT[:9], TEXT[60:64]):
        reply = drafted.generate(prompt, **drafts, **REPLY)
        assert reply.token_ids == plain.generate(prompt, speculate="off", **REPLY).token_ids
        assert reply.stats.accepted_tokens > 10


def test_a_reply_runs_to_the_end_of_the_context(taught, convert, pair):
    source, _, saved = taught
    cpu, gpu = pair(convert(source, drafter=saved), context=128)
    reply = gpu.session().generate(TEXT[:60], speculate="eagle", draft_tokens=4, ignore_eos=True)
    assert reply.token_ids == cpu.session().generate(TEXT[:60], speculate="off", ignore_eos=True).token_ids
    assert (reply.finish_reason, reply.stats.accepted_tokens > 0) == ("context", True)


def test_in_int8_and_float16_they_are_still_accepted(taught, convert, pair):
    source, _, saved = taught
    _, gpu = pair(convert(source, drafter=saved, quantize="int8", activation_data_type="fp16"))
    assert gpu.session().generate(TEXT[:9], speculate="eagle", draft_tokens=4, **REPLY).stats.accepted_tokens > 10


def test_auto_drafts_nothing(checkpoint, tmp_path, convert, pair):
    cpu, gpu = pair(convert(checkpoint, drafter=random_head(reference(checkpoint)).save(tmp_path / "head")))
    expected, reply = (engine.session().generate(random_ids(20) * 2, **REPLY) for engine in (cpu, gpu))
    assert (reply.token_ids, reply.stats.drafted_tokens) == (expected.token_ids, 0)


def test_an_earlier_bundle_runs_without_its_head_and_its_batch(pair):
    _, gpu = pair(FIXTURES / "format-1/int8-eagle.litertlm")
    with pytest.raises(edge.UsageError, match="for a CPU alone: convert it again"):
        gpu.session().generate("the town", speculate="eagle")
    expected = gpu.session().generate("the town", max_tokens=5).token_ids
    assert gpu.session().generate("the town", max_tokens=5, draft_tokens=3).token_ids == expected
    assert gpu.session().candidates("the town", 2, max_tokens=5)[1].token_ids == expected
