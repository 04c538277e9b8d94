"""Other converters' decoders that take a fixed batch above one, against transformers."""

import pytest
import torch

import edge
from edge.backends import Graph
from tests.support.checkpoints import assert_close, random_ids, reference_greedy, reference_logits
from tests.support.forms import BATCH_SIZES, CHECKPOINT, bundle_of
from tests.support.state import assert_as_fresh

IDS = random_ids(40)
DRAWN = {"max_tokens": 6, "temperature": 1.5, "ignore_eos": True}
BACKENDS = ["cpu", "tflite", pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module", params=BATCH_SIZES)
def form(request):
    return request.param


@pytest.fixture(scope="module", params=BACKENDS)
def batched(request, form, tmp_path_factory):
    path = bundle_of(form, tmp_path_factory.mktemp(form))
    settings = {"backend": request.param, "activation_data_type": "fp32", "prefix_cache_mb": 0}
    with edge.Engine(path, threads=1, **settings) as engine:
        yield engine


@pytest.fixture
def signatures(monkeypatch):
    """The signature of each call from here on."""
    called, bind = [], Graph.bind

    def recording(self, name, *arrays):
        call = bind(self, name, *arrays)
        return lambda: (called.append(name), call())

    monkeypatch.setattr(Graph, "bind", recording)
    return called


def test_one_sequence_goes_back_and_forth_between_prefill_and_decode(batched):
    expected, session = reference_logits(CHECKPOINT, IDS), batched.session()
    session.prefill(IDS[:14])
    assert_close(session.logits(IDS[14:18]), expected[14:18])
    session.prefill(IDS[18:36])
    assert_close(session.fork().logits(IDS[36:]), expected[36:])
    session.rewind(20)
    assert_close(session.logits(IDS[20:23]), expected[20:23])


def test_a_greedy_reply_is_that_of_transformers(batched):
    reply = batched.session().generate(IDS, max_tokens=8, ignore_eos=True)
    assert reply.token_ids == reference_greedy(CHECKPOINT, IDS, 8)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_candidates_come_from_one_prefill_and_share_their_calls(batched, form, signatures, count):
    replies = batched.session().candidates(IDS[:17], count, seed=5, logprobs=True, **DRAWN)
    calls_in_a_step = -(-count // BATCH_SIZES[form])
    assert signatures == ["prefill_16", *["decode"] * (1 + 5 * calls_in_a_step)]
    assert len({tuple(reply.token_ids) for reply in replies}) == count
    for reply in replies:
        expected = torch.tensor(reference_logits(CHECKPOINT, IDS[:17] + reply.token_ids))[16:-1].log_softmax(1)
        assert_close([entry.logprob for entry in reply.logprobs], expected[range(6), reply.token_ids])


def test_a_chat_goes_on_from_the_chosen_candidate(batched):
    chat = batched.conversation()
    chat.candidates("Où est le café?", 3, seed=1, **DRAWN)
    chat.choose(1)
    assert assert_as_fresh(batched, chat, "And then?").stats.cached_tokens > 15


def test_guidance_gives_the_reply_of_our_own_bundle(batched, load):
    options = {"negative_prompt": "the", "guidance_scale": 2, "max_tokens": 6, "ignore_eos": True}
    expected = load(CHECKPOINT).session().generate(IDS[:9], **options).token_ids
    assert batched.session().generate(IDS[:9], **options).token_ids == expected
