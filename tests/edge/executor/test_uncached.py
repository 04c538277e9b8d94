"""Decoders with no KV cache: a trace of transformers' model, and small graphs for the other forms."""

import numpy as np
import pytest

import edge
from converters.graph import DType, Signature, TfliteModel, constant, ops, placeholder
from edge.bundle import names
from edge.bundle.container import Kind, Part
from tests.support.checkpoints import assert_close, random_ids, reference_greedy, reference_logits
from tests.support.forms import CHECKPOINT, bundle_of, with_decoder
from tests.support.state import assert_as_fresh

IDS = random_ids(40)
RANDOM = np.random.default_rng(0)
TABLE, HEAD = RANDOM.standard_normal((2, 448, 8)).astype(np.float32)


@pytest.fixture(scope="module", params=["cpu", "tflite"])
def traced(request, tmp_path_factory):
    path = bundle_of("uncached", tmp_path_factory.mktemp("uncached"))
    with edge.Engine(path, threads=1, backend=request.param, prefix_cache_mb=0) as engine:
        yield engine


def test_a_traced_model_gives_the_logits_of_transformers(traced):
    expected, session = reference_logits(CHECKPOINT, IDS), traced.session()
    session.prefill(IDS[:20])
    assert_close(session.fork().logits(IDS[20:]), expected[20:])
    session.rewind(7)
    assert_close(session.logits(IDS[7:9]), expected[7:9])


def test_its_reply_ends_with_its_length(traced):
    reply = traced.session().generate(IDS, ignore_eos=True)
    assert (reply.token_ids, reply.finish_reason) == (reference_greedy(CHECKPOINT, IDS, 24), "context")
    with pytest.raises(edge.ContextError):
        traced.session().generate(IDS * 2)


def test_its_chats_have_candidates_and_are_saved(traced, tmp_path):
    chat = traced.conversation()
    replies = chat.candidates("Où?", 2, max_tokens=4, temperature=2, seed=1)
    assert replies[0].token_ids != replies[1].token_ids
    chat.choose(1)
    chat.save(tmp_path / "chat")
    assert_as_fresh(traced, traced.restore(tmp_path / "chat"), "the")


def averaging(length, *, embedded=False, masked=False, last=False, ids="tokens", further=()):
    """A model whose logits come from the sum of the embeddings so far. With a mask, they come from their mean."""
    if embedded:
        inputs = {"embeddings": placeholder([1, length, 8])}
        rows = inputs["embeddings"]
    else:
        inputs = {ids: placeholder([1, length], DType.INT32)}
        rows = embed(inputs[ids])
    if masked:
        inputs |= {"mask": placeholder([1, 1, length, length]), "input_pos": placeholder([length], DType.INT32)}
        counts = ops.reshape(ops.add(ops.cast(inputs["input_pos"], DType.FLOAT32), 1), [1, -1, 1])
        means = ops.matmul(ops.softmax(inputs["mask"]), ops.reshape(rows, [1, 1, -1, 8]))
        sums = ops.mul(ops.reshape(means, [1, -1, 8]), counts)
    else:
        sums = ops.total(rows, 1) if last else ops.running_sum(rows, 1)
    inputs |= {name: placeholder([1]) for name in further}
    return Signature("serving_default", inputs, {"output_0": ops.fully_connected(sums, constant(HEAD))})


def embed(ids):
    return ops.reshape(ops.gather(constant(TABLE), ops.reshape(ids, [-1])), [1, -1, 8])


def bundle_with(signatures, target):
    ids = placeholder([1, 1], DType.INT32)
    embedder = TfliteModel([Signature("embedder", {"token_ids": ids}, {"embeddings": embed(ids)})])
    extra = [Part(Kind.GRAPH, embedder.write, {"model_type": names.EMBEDDER})]
    return with_decoder(TfliteModel(signatures).write, target, extra)


def dynamic(**form):
    return averaging(2, **form).with_dynamic_axes(averaging(3, **form))


STATIC = {"one input": {"ids": "args_0"}, "embeddings": {"embedded": True}, "a mask and positions": {"masked": True}}
FORMS = [
    *(pytest.param(averaging(83, **form), "cpu", id=name) for name, form in STATIC.items()),
    *(
        pytest.param(averaging(83, **form), "gpu", id=f"{name}, gpu", marks=pytest.mark.gpu)
        for name, form in STATIC.items()
    ),
    pytest.param(dynamic(masked=True), "cpu", id="dynamic"),
    pytest.param(dynamic(last=True), "cpu", id="dynamic, last logits"),
]


@pytest.mark.parametrize(("signature", "backend"), FORMS)
def test_each_form_reads_the_whole_sequence(tmp_path, signature, backend):
    ids = random_ids(80)  # a dynamic graph's length grows past 64
    expected = TABLE[ids].cumsum(0) @ HEAD.T
    path = bundle_with([signature], tmp_path / "model.litertlm")
    with edge.Engine(path, backend=backend, activation_data_type="fp32", threads=1) as engine:
        session = engine.session()
        assert_close(session.logits(ids[:3]), expected[:3])
        session.prefill(ids[3:60])
        assert_close(session.logits(ids[60:]), expected[60:])
        session.rewind(10)
        assert session.generate([ids[10]], max_tokens=1, ignore_eos=True).token_ids == [expected[10].argmax()]


@pytest.mark.parametrize(
    ("signatures", "reason"),
    [
        ([averaging(16, further=["past_key_0"])], "no KV cache under a name .* unsupported input past_key_0"),
        ([averaging(1)], "no KV cache under a name"),
        ([averaging(16), Signature("decode", averaging(1).inputs, {})], "no KV cache under a name"),
        ([averaging(16, last=True)], "export it with logits at every position"),
    ],
    ids=["a cache of another name", "one token", "a hidden cache", "logits after the padding"],
)
def test_a_graph_that_would_lose_the_sequence_is_refused(tmp_path, signatures, reason):
    with pytest.raises(edge.BundleError, match=reason):
        edge.Engine(bundle_with(signatures, tmp_path / "model.litertlm"))
