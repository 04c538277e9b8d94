"""Pictures as each of LiteRT-LM's model types prepares them, and masks that look ahead.

The encoders are random linear maps, so that every value of every input, and its place, bears on the reply.
"""

import functools

import numpy as np
import PIL.Image
import pytest
from google.protobuf.json_format import ParseDict

import edge
from converters.graph import DType, Signature, TfliteModel, constant, ops, placeholder
from edge.bundle import names
from edge.bundle.container import Bundle, Kind, Part, write_bundle
from tests.support.checkpoints import assert_close
from tests.support.exported import dynamic_llama_logits
from tests.support.foreign import fixture, repacked, words
from tests.support.litert_lm import bare_engine, chat_in_litert_lm

WIDTH = 64  # of the decoder's embeddings
SOFT = "<image_soft_token>"


def mapped(x, width, seed):
    weights = np.random.default_rng(seed).normal(0, x.shape[-1] ** -0.5, (width, x.shape[-1]))
    return ops.fully_connected(x, constant(weights))


def mixed(x, rows):
    return ops.transpose(mapped(ops.transpose(x, [0, 2, 1]), rows, seed=0), [0, 2, 1])


def encoder(patches, values, rows, positions=(), real=None):
    """`real` rows are marked in a mask."""
    inputs = {"images": placeholder([1, patches, values])}
    inputs |= {name: placeholder([1, patches, 2], DType.INT32) for name in positions}
    x = mapped(inputs["images"], WIDTH, seed=1)
    for seed, name in enumerate(positions, 2):
        x = ops.add(x, ops.sin(ops.mul(mapped(ops.cast(inputs[name], DType.FLOAT32), WIDTH, seed), 3)))
    outputs = {"features": ops.sin(ops.mul(mixed(x, rows), 6))}
    if real:
        levels = ops.add(
            ops.mean(outputs["features"]), constant(np.where(np.arange(rows) < real, 2, -2)[None, :, None])
        )
        outputs["mask"] = ops.greater(ops.reshape(levels, [1, rows]), 0)
    return Signature(f"vision_{rows}", inputs, outputs)


def whole_encoder(width, height, rows):
    images = placeholder([1, height, width, 3])
    features = ops.sin(ops.mul(mapped(ops.reshape(images, [1, rows, -1]), WIDTH, seed=1), 6))
    return Signature("vision", {"images": images}, {"features": features})


def adapter(rows, pooled=None, batch=(1,)):
    features = placeholder([1, rows, WIDTH])
    embeddings = mapped(ops.reshape(features, [*batch, pooled or rows, -1]), WIDTH, seed=9)
    return Signature(f"vision_adapter_{pooled or rows}", {"features": features}, {"mm_embedding": embeddings})


@functools.cache
def wordless(base):
    """The tokens that a comparison of words would miss. A bundle that suppresses them shows every choice."""
    with edge.Engine(fixture(base), threads=1) as engine:
        vocabulary = range(engine.session().logits([2]).shape[-1])
        return [token for token in vocabulary if not words(engine.detokenize([token]))]


def bundle(folder, model_type, spelling, encoders, adapters=(), base="gemma3-vision"):
    """An exported decoder with these graphs for pictures, and a template that writes `spelling` for one."""

    def describe(llm):
        llm.suppress_tokens.ids.extend(wordless(base))
        llm.llm_model_type.Clear()
        ParseDict(model_type, llm.llm_model_type)
        llm.jinja_prompt_template = llm.jinja_prompt_template.replace("<start_of_image>", spelling)

    source = Bundle(repacked(fixture(base), folder / "described.litertlm", llm=describe))
    graphs = {names.VISION_ENCODER: encoders, names.VISION_ADAPTER: adapters}
    parts = [Part(s.kind, bytes(source.view(s)), s.items) for s in source.sections if s.name not in graphs]
    parts += [
        Part(Kind.GRAPH, TfliteModel(graph).write, {"model_type": name}) for name, graph in graphs.items() if graph
    ]
    write_bundle(folder / "b.litertlm", parts)
    return folder / "b.litertlm"


def noise(folder, width, height, seed=0):
    path = folder / f"{width}x{height}-{seed}.png"
    PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)).save(
        path, compress_level=0
    )
    return path


def replies(path, messages):
    with edge.Engine(path, threads=1, max_tokens=16) as engine:
        chat = engine.conversation()
        return [chat.send([p if isinstance(p, str) else edge.Image(p) for p in message]) for message in messages]


def assert_answers_as_litert_lm(path, *messages):
    ours = [words(reply.text) for reply in replies(path, messages)]
    assert min(map(len, ours)) > 5
    assert ours == [words(text) for text in chat_in_litert_lm(path, messages, max_tokens=16)]
    return ours


def assert_sees_as_litert_lm(path, size):
    """At a size that needs no resampling, or with the filter that both share."""
    picture = noise(path.parent, *size)
    (reply,) = assert_answers_as_litert_lm(path, ["The ferry", picture, "Who?"])
    assert reply != words(replies(path, [["The ferry", noise(path.parent, *size, seed=1), "Who?"]])[0].text)


@pytest.mark.parametrize("size", [(24, 18), (12, 36), (30, 12)], ids=["full", "tall", "padded"])
def test_gemma_4s_merged_patches(tmp_path, size):
    settings = {"patch_width": 2, "patch_height": 2, "max_num_patches": 108, "merge_patches": True}
    settings["end_of_image_token"] = {"token_str": "<pad>"}  # LiteRT-LM gives the end this one's per-layer embedding
    graph = encoder(12, 6 * 6 * 3, 12, ["positions_xy"])
    assert_sees_as_litert_lm(bundle(tmp_path, {"gemma4": settings}, "", [graph], base="gemma4-omni"), size)


def generic(**settings):
    markers = {"delimiter_regex": "(<image>)", "image_token_regex": "<image>", "image_prefix": "See"}
    size = {"image_tensor_width": 24, "image_tensor_height": 16, "patch_width": 4, "patch_height": 4}
    return {"generic_model": {"image_enabled": True, **markers, **size, **settings}}


GENERIC = {  # settings, the encoder's patches, values and rows in each signature, the rows in its mask, an adapter
    "plain": ({}, [(24, 48, 24)], None, False),
    "pooled and padded": ({"pooling_kernel_size": 2, "max_num_patches": 32}, [(32, 48, 8)], None, True),
    "pooled by the graph alone": ({}, [(35, 48, 7)], None, False),
    "oblong patches": ({"patch_height": 2}, [(48, 24, 12)], None, True),
    "several sizes": ({"pooling_kernel_size": 2}, [(16, 48, 4), (32, 48, 8), (64, 48, 16)], None, True),
    "counted by a mask": ({}, [(24, 48, 12)], 7, True),
}


@pytest.mark.parametrize("name", GENERIC)
def test_generic_patches(tmp_path, name):
    settings, shapes, real, adapted = GENERIC[name]
    encoders = [encoder(*shape, ["positions_xy"], real) for shape in shapes]
    adapters = [adapter(shape[2]) for shape in shapes if adapted]
    assert_sees_as_litert_lm(bundle(tmp_path, generic(**settings), "<image>", encoders, adapters), (24, 16))


@pytest.mark.parametrize("adapters", [[], [adapter(8, 4)]], ids=["fused", "adapted"])
def test_fast_vlm(tmp_path, adapters):
    settings = {"fast_vlm": {"image_tensor_width": 24, "image_tensor_height": 16}}
    assert_sees_as_litert_lm(bundle(tmp_path, settings, SOFT, [whole_encoder(24, 16, 8)], adapters), (24, 16))


LFM2 = {"image_tensor_width": 24, "image_tensor_height": 16, "patch_width": 4, "patch_height": 4}
OWN_LEVELS = {"normalization_mean": [0.1, 0.4, 0.9], "normalization_std": [0.3, 0.7, 0.5]}
OWN_LEVELS |= {"normalization_rescale_factor": 0.005}
OWN_LEVELS |= {"start_of_image_token": {"token_str": "<start_of_image>"}, "end_of_image_token": {"token_str": "the"}}


@pytest.mark.parametrize(
    ("settings", "spelling", "shape", "size", "batch"),
    [
        ({}, "<image>", (1024, 768, 8), (512, 512), (1,)),
        (LFM2 | OWN_LEVELS, "<|image_start|>", (32, 48, 8), (24, 16), ()),
    ],
    ids=["defaults", "its own settings, and rows with no batch axis"],
)
def test_lfm2(tmp_path, settings, spelling, shape, size, batch):
    path = bundle(tmp_path, {"lfm2": settings}, spelling, [encoder(*shape)], [adapter(8, batch=batch)])
    assert_sees_as_litert_lm(path, size)


def test_an_adapter_that_pools_gets_every_patch_where_litert_lm_gives_it_the_first_quarter(tmp_path):
    images = placeholder([1, 24, 48])
    features = ops.sin(ops.mul(mapped(images, WIDTH, seed=1), 6))
    pooling = adapter(24, 6)

    def built(name, features, adapters):
        (tmp_path / name).mkdir()
        graph = Signature("vision", {"images": images}, {"features": features})
        return bundle(tmp_path / name, {"lfm2": LFM2}, "<image>", [graph], adapters)

    message = [noise(tmp_path, 24, 16), "Who?"]
    apart = built("apart", features, [pooling])
    fused = built("fused", mapped(ops.reshape(features, [1, 6, -1]), WIDTH, seed=9), [])
    quarter = built("quarter", ops.mul(features, constant((np.arange(24) < 6)[None, :, None] * 1.0)), [pooling])
    whole, part = (words(replies(path, [message])[0].text) for path in (apart, quarter))
    assert [whole] == assert_answers_as_litert_lm(fused, message)
    assert whole != part == words(*chat_in_litert_lm(apart, [message], max_tokens=16))


@pytest.fixture(scope="module")
def minicpm(tmp_path_factory):
    graph = encoder(1088, 588, 4, ["positions_xy", "vit_positions"])
    return bundle(tmp_path_factory.mktemp("minicpm"), {"minicpmv4": {}}, SOFT, [graph])


@pytest.mark.parametrize("size", [(50, 31), (701, 403), (803, 1001), (900, 1), (3, 2000)], ids=str)
def test_minicpms_slices(minicpm, size):
    assert_sees_as_litert_lm(minicpm, size)


def test_minicpm_numbers_the_pictures_of_each_message(minicpm, tmp_path):
    first, second = (noise(tmp_path, 30, 20, seed) for seed in range(2))
    assert_answers_as_litert_lm(minicpm, [first, "or", second])
    with edge.Engine(minicpm, threads=1, max_tokens=0) as engine:
        chat = engine.conversation()
        chat.send([edge.Image(first), edge.Image(second)])
        text = engine.detokenize(chat.send([edge.Image(second)]).prompt_ids)
    assert [part[0] for part in text.split("<image_id>")[1:]] == ["0", "1", "0"]


@pytest.mark.parametrize(("budget", "views"), [(None, 5), (20, 5), (19, 3), (12, 3), (11, 1), (4, 1)])
def test_a_budget_bounds_the_slices(minicpm, budget, views):
    with edge.Engine(minicpm, threads=1, max_tokens=0) as engine:
        picture = edge.Image(PIL.Image.new("RGB", (800, 1000)), token_budget=budget)
        rows = engine.conversation().send([picture]).prompt_ids.count(*engine.tokenize(SOFT))
    assert rows == 4 * views


@pytest.mark.parametrize(
    ("settings", "graph", "budget", "message"),
    [
        ({"lfm2": LFM2}, encoder(24, 48, 6), 5, "at least 6 tokens"),
        ({"minicpmv4": {}}, encoder(1088, 588, 4), 3, "at least 4 tokens"),
        ({"lfm2": LFM2 | {"patch_width": 5}}, encoder(24, 48, 6), None, "patches of 5x4 do not fill"),
        ({"lfm2": LFM2}, encoder(16, 48, 4), None, "the metadata leads to"),
        ({"lfm2": LFM2}, whole_encoder(24, 16, 8), None, "takes no patches"),
        ({"lfm2": LFM2 | {"normalization_std": [1, 0, 1]}}, encoder(24, 48, 6), None, "how this bundle prepares"),
        ({"lfm2": LFM2 | {"normalization_mean": [1]}}, encoder(24, 48, 6), None, "how this bundle prepares"),
        ({"gemma4": {"max_num_patches": 8}}, encoder(24, 48, 6), None, "how this bundle prepares"),
    ],
)
def test_what_does_not_fit_is_named_and_text_still_runs(tmp_path, settings, graph, budget, message):
    path = bundle(tmp_path, settings, "<image>" if "lfm2" in settings else SOFT, [graph])
    with edge.Engine(path, threads=1, max_tokens=2) as engine:
        with pytest.raises(edge.EdgeError, match=message):
            engine.conversation().send([edge.Image(noise(tmp_path, 24, 16), token_budget=budget)])
        assert engine.conversation().send("Who?").token_ids


def looking_ahead(folder, base, **settings):
    def describe(llm):  # LiteRT-LM cannot fill a template that wants strings
        llm.suppress_tokens.ids.extend(wordless(base))
        if base == "gemma3-ring":
            llm.jinja_prompt_template = llm.jinja_prompt_template.replace("['content']", "['content'][0]['text']")

    def change(executor):
        executor.llm_executor_metadata.attention_mask_settings.Clear()
        ParseDict(settings, executor.llm_executor_metadata.attention_mask_settings)

    return repacked(fixture(base), folder / f"{len(settings)}.litertlm", llm=describe, executor=change)


BOTH_WAYS = "ATTENTION_MASK_TYPE_BIDIRECTIONAL"
STORY = "The ferry leaves the island at dawn, and the keeper counts the boats as they pass. Who is there? "
TEXTS = pytest.mark.parametrize("text", [STORY[:40], STORY * 2], ids=["short", "long"])


@TEXTS
@pytest.mark.parametrize("base", ["llama-static", "gemma3-vision"])
def test_a_mask_that_is_open_both_ways(tmp_path, base, text):
    path = looking_ahead(tmp_path, base, attention_mask_type=BOTH_WAYS)
    assert assert_answers_as_litert_lm(path, [text]) != [
        words(replies(looking_ahead(tmp_path, base), [[text]])[0].text)
    ]


def assert_dynamic_llama_says(reply, open_spans):
    """Each token of the reply, and its log probability, against transformers.

    LiteRT-LM is a reference only for the first token from this graph. The graph computes its shapes as it runs, so
    LiteRT moves the tensors between the operators during a call. If XNNPACK then allocates its workspace where they
    were, it can take a copy's old target for its source, and skips that copy in the calls that follow.
    """
    ids = reply.prompt_ids + reply.token_ids[:-1]
    logits = dynamic_llama_logits(ids, open_spans)[-len(reply.token_ids) :]
    logprobs = logits.log_softmax(-1)
    logprobs[:, wordless("llama-dynamic")] = -np.inf
    best = logprobs.max(-1)
    assert len(reply.token_ids) == 16
    assert reply.token_ids == best.indices.tolist()
    assert_close([step.logprob for step in reply.logprobs], best.values)


@TEXTS
def test_a_dynamic_graph_opens_its_mask_over_all_but_the_last_token(tmp_path, text):
    path = looking_ahead(tmp_path, "llama-dynamic", attention_mask_type=BOTH_WAYS)
    with edge.Engine(path, threads=1) as engine:
        reply = engine.conversation().send(text, max_tokens=16, logprobs=True)
    assert_dynamic_llama_says(reply, [slice(0, len(reply.prompt_ids) - 1)])


def test_a_dynamic_graph_with_an_open_mask_begins_its_reply_as_litert_lm(tmp_path):
    path = looking_ahead(tmp_path, "llama-dynamic", attention_mask_type=BOTH_WAYS)
    texts = [(STORY * 2)[:length] for length in (5, 10, 15, 20, 25, 30, 40, 60, 100, 190)]
    with edge.Engine(path, threads=1, max_tokens=1) as engine:
        ours = [engine.conversation().send(text).text for text in texts]
    theirs = [chat_in_litert_lm(path, [text], max_tokens=1)[0] for text in texts]
    assert len(set(ours)) > 3
    assert ours == theirs


@pytest.mark.parametrize("field", ["attention_mask_type", "local_attention_mask_type"])
def test_a_local_mask_follows_the_global_one_and_looks_ahead_within_its_window(tmp_path, field):
    path = looking_ahead(tmp_path, "gemma3-ring", sliding_window_size=4, **{field: BOTH_WAYS})
    assert_answers_as_litert_lm(path, ["Who is there?"])


TURNS = [("Who?", 1), (STORY, 16)]  # each message, and the most tokens in its reply


def looking_ahead_in_unclosed_turns(folder, base):
    def describe(llm):  # LiteRT-LM does not close a turn that was cut short
        llm.jinja_prompt_template = (
            "{% for m in messages %}{% if m.role == 'user' %}<|turn>{{ m.content[0].text }}<turn|>"
            "{% else %}{{ m.content[0].text }}{% endif %}{% endfor %}"
        )

    return repacked(looking_ahead(folder, base, attention_mask_type=BOTH_WAYS), folder / "b.litertlm", llm=describe)


def test_a_later_turn_looks_ahead_too(tmp_path):
    path = looking_ahead_in_unclosed_turns(tmp_path, "llama-static")
    with edge.Engine(path, threads=1) as engine:
        chat = engine.conversation()
        ours = [chat.send(text, max_tokens=most).text for text, most in TURNS]
    with bare_engine(path) as engine, engine.create_conversation() as chat:
        theirs = [chat.send_message(text, max_output_tokens=most)["content"][0]["text"] for text, most in TURNS]
    assert len(words(ours[1])) > 5
    assert list(map(words, ours)) == list(map(words, theirs))


def test_a_later_turn_looks_ahead_in_a_dynamic_graph(tmp_path):
    path = looking_ahead_in_unclosed_turns(tmp_path, "llama-dynamic")
    with edge.Engine(path, threads=1) as engine:
        chat = engine.conversation()
        first, second = [chat.send(text, max_tokens=most, logprobs=True) for text, most in TURNS]
    first_end = len(first.prompt_ids)
    assert_dynamic_llama_says(second, [slice(0, first_end - 1), slice(first_end, len(second.prompt_ids) - 1)])


def test_tokens_that_saw_another_prompt_are_not_reused(tmp_path):
    path = looking_ahead(tmp_path, "llama-dynamic", attention_mask_type=BOTH_WAYS)
    with edge.Engine(path, threads=1, max_tokens=16) as engine:
        earlier = engine.conversation()
        earlier.send(STORY + STORY[::-1])
        later = engine.conversation().send(STORY + "Who?")
    assert later.token_ids == replies(path, [[STORY + "Who?"]])[0].token_ids
