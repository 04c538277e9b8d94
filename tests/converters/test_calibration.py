"""int4 with calibration: the blocks' graphs, the rounding, the choice of int8 tensors, and users' mistakes."""

import gc
import subprocess
import sys
import tempfile
import tracemalloc

import numpy as np
import pytest
import torch

import converters
import edge
from converters import quantize
from converters.calibration import procedure, text
from converters.calibration.blocks import STREAM, BlockGraph, embed_ids
from converters.calibration.gptq import Moments, Rounded, gptq_round
from converters.calibration.sensitivity import Predictions
from converters.chat import read_chat
from converters.families import FAMILIES
from converters.graph import DType
from converters.rotation import rotate_model
from converters.sources.checkpoint import Checkpoint
from edge.bundle.container import Bundle, Kind
from edge.bundle.tflite import schema
from tests.support.bundles import but_for_its_source
from tests.support.checkpoints import (
    BOS,
    LLAMA,
    PROSE,
    assert_close,
    mean_kl,
    random_ids,
    reference,
    reference_logits,
    save_llama,
    save_tokenizer,
)
from tests.support.command import edge_command
from tests.support.families import save_published
from tests.support.litert_lm import chat_in_litert_lm, printable
from tests.support.multimodal import OMNI
from tests.support.paths import FIXTURES, ROOT
from tests.support.whisper import save_whisper

TEXT = PROSE * 20
each_family = pytest.mark.parametrize("name", ["Qwen2, sliding", "Gemma 3", "Phi-4-mini", "Granite 4", "Gemma 4"])


def source_of(name, folder):
    return FIXTURES / "gemma4-ple/checkpoint" if name == "Gemma 4" else save_published(folder / "source", name)


def read(source):
    checkpoint = Checkpoint(source, None)
    return FAMILIES[checkpoint.config.get("model_type", str)](checkpoint), read_chat(checkpoint)


def written(path, content=TEXT, **how):
    path.write_text(content, **{"encoding": "utf-8"} | how)
    return path


@each_family
def test_the_blocks_in_turn_give_the_logits_of_transformers(tmp_path, name):
    source = source_of(name, tmp_path)
    ids = np.array(random_ids(36), np.int32) + 10  # past the media tokens
    spec = read(source)[0].decoder
    state = {STREAM: embed_ids(spec.embedding, ids)}
    for index in range(len(spec.blocks)):
        state, _ = BlockGraph(spec, index, len(ids)).run(ids, state)
    x = state[STREAM][0]
    logits = x / np.sqrt(np.square(x).mean(1, keepdims=True) + spec.norm.epsilon) * spec.norm.weight.read()
    logits = logits @ spec.head.read().T
    logits = np.tanh(logits / spec.logit_cap) * spec.logit_cap if spec.logit_cap else logits
    assert_close(logits, reference_logits(source, ids.tolist()))


def test_a_block_shows_the_inputs_that_the_linear_layers_of_transformers_get(checkpoint):
    ids = np.array(random_ids(20), np.int32)
    spec = read(checkpoint)[0].decoder
    expected = {}
    hooks = [
        module.register_forward_pre_hook(lambda _, inputs, name=name: expected.update({name: inputs[0][0].numpy()}))
        for name, module in reference(checkpoint).named_modules()
        if name.startswith("model.layers.0.") and isinstance(module, torch.nn.Linear)
    ]
    reference_logits(checkpoint, ids.tolist())
    for hook in hooks:
        hook.remove()
    _, seen = BlockGraph(spec, 0, len(ids)).run(ids, {STREAM: embed_ids(spec.embedding, ids)})
    parts = ["self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"]
    for inputs, part in zip(seen.values(), parts, strict=True):
        assert_close(inputs, expected[f"model.layers.0.{part}"])


@pytest.mark.parametrize("block", [32, None])
def test_compensation_halves_the_error_on_new_inputs_that_are_correlated(block):
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((160, 160), np.float32) * np.geomspace(1, 0.01, 160, dtype=np.float32)[:, None]
    seen, new = rng.standard_normal((2, 2000, 160), np.float32) @ mixing
    matrix = rng.standard_normal((48, 160), np.float32)
    moments = Moments(160)
    moments.add(seen)
    encoding = quantize.Int4(block)
    scales = encoding.scales(matrix)
    nearest = Rounded(np.rint(matrix / np.repeat(scales, block or 160, 1)).clip(-8, 7).astype(np.int8), scales)
    compensated = gptq_round(matrix, moments, encoding)
    ours, plain = (np.square(new @ (r.values() - matrix).T).sum() for r in (compensated, nearest))
    assert ours < plain / 2


@pytest.mark.parametrize("rows", [np.zeros((8, 64)), np.ones((3, 64)), np.eye(64)[:5] * 1e6], ids=["0", "1", "few"])
def test_inputs_that_say_little_still_give_weights_near_the_originals(rows):
    matrix = np.random.default_rng(0).standard_normal((8, 64), np.float32)
    moments = Moments(64)
    moments.add(rows.astype(np.float32))
    assert np.square(gptq_round(matrix, moments, quantize.Int4(32)).values() - matrix).mean() < 0.05


@each_family
def test_calibration_brings_a_family_nearer_to_float_and_litert_lm_runs_it(tmp_path, load, name):
    source = source_of(name, tmp_path)
    exact = load(source)
    plain = load(source, quantize="int4", calibration=False)
    calibrated = load(source, quantize="int4", calibration=True)
    session = exact.session()
    replies = session.candidates("Alice", 12, max_tokens=30, temperature=1, seed=1000, ignore_eos=True)
    texts = [reply.prompt_ids + reply.token_ids for reply in replies]
    expected, before, after = (
        np.concatenate([engine.session().logits(ids) for ids in texts]) for engine in (exact, plain, calibrated)
    )
    assert mean_kl(expected, after) < 0.9 * mean_kl(expected, before)
    question = "Alice counts the boats in the harbour. " * 6  # past each window and the rotary switch
    reply = calibrated.conversation().send(question, max_tokens=8, temperature=0)
    (official,) = chat_in_litert_lm(calibrated.path, [question], max_tokens=8, context=calibrated.context)
    assert printable(official), "two empty replies would agree"
    assert printable(official) == printable(calibrated.detokenize(reply.token_ids))


@pytest.mark.parametrize("name", ["Qwen2, sliding", "Phi-4-mini", "Granite 4"])
def test_int4_fast_has_a_scale_for_each_row_is_near_to_float_and_runs_in_litert_lm(tmp_path, load, name):
    source = source_of(name, tmp_path)
    exact = load(source)
    fast = load(source, quantize="int4-fast")
    plain = load(source, quantize="int4", calibration=False)
    replies = exact.session().candidates("Alice", 12, max_tokens=30, temperature=1, seed=1000, ignore_eos=True)
    texts = [reply.prompt_ids + reply.token_ids for reply in replies]
    expected, found, uncalibrated = (
        np.concatenate([engine.session().logits(ids) for ids in texts]) for engine in (exact, fast, plain)
    )
    assert mean_kl(expected, found) < 1.2 * mean_kl(expected, uncalibrated)

    bundle = Bundle(fast.path)
    model = schema.ModelT.InitFromPackedBuf(bytes(bundle.view(bundle.require(Kind.GRAPH))))
    narrow = [tensor for tensor in model.subgraphs[0].tensors if tensor.type == DType.INT4]
    assert len(narrow) >= 5
    assert all(len(tensor.quantization.scale) == tensor.shape[0] for tensor in narrow)

    question = "Alice counts the boats in the harbour. " * 6
    reply = fast.conversation().send(question, max_tokens=8, temperature=0)
    (official,) = chat_in_litert_lm(fast.path, [question], max_tokens=8, context=fast.context)
    assert printable(official) == printable(fast.detokenize(reply.token_ids)) != ""


def test_a_rotated_models_predictions_are_the_originals(checkpoint):
    """They decide which matrices keep 8 bits."""
    ids = np.array(random_ids(20), np.int32)
    spec, _ = read(checkpoint)
    found = []
    for decoder in (spec.decoder, rotate_model(spec).decoder):
        state = {STREAM: embed_ids(decoder.embedding, ids)}
        for index in range(len(decoder.blocks)):
            state, _ = BlockGraph(decoder, index, len(ids)).run(ids, state)
        found.append(np.sort(Predictions(decoder, state[STREAM])._expected))
    assert_close(*found)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("Gemma 3", {}, "would ruin a gemma3"),
        ("Granite 4", {"calibration": False}, "without calibration"),
        ("Granite 4", {"lora_rank": 4}, "merge it with --lora"),
    ],
)
def test_int4_fast_is_refused_where_it_would_ruin_the_model(tmp_path, name, options, cause):
    with pytest.raises(edge.UsageError, match=cause):
        converters.convert(source_of(name, tmp_path), tmp_path / "b", quantize="int4-fast", **options)


@pytest.mark.parametrize("loud", [0, 3])
def test_int8_goes_to_the_block_that_matters_and_stays_in_its_budget(tmp_path, loud):
    source = save_llama(tmp_path / "source", num_hidden_layers=4)
    model = type(reference(source)).from_pretrained(source)
    for index, layer in enumerate(model.model.layers):
        for linear in (layer.self_attn.o_proj, layer.mlp.down_proj):
            linear.weight.data *= 1 if index == loud else 1e-3
    model.save_pretrained(tmp_path / "changed")
    save_tokenizer(tmp_path / "changed")
    spec, chat = read(tmp_path / "changed")
    pool = quantize.ConstantPool(procedure.calibrate(spec, quantize.RECIPES["int4"], chat, None, lambda _: None))
    blocks = [BlockGraph(spec.decoder, index, 8).groups.values() for index in range(4)]
    tensors = [[pool.linear(weight) for group in groups for weight in group] for groups in blocks]
    wide = [sum(np.prod(tensor.shape) for tensor in block if tensor.dtype == DType.INT8) for block in tensors]
    assert wide[loud] > sum(wide) / 2
    assert 0.15 < sum(wide) / sum(np.prod(tensor.shape) for block in tensors for tensor in block) < 0.16 * 4.5 / 3.5


def test_memory_follows_one_block_and_not_the_model(tmp_path):
    def peak(layers):
        source = save_llama(tmp_path / str(layers), num_hidden_layers=layers, hidden_size=256, intermediate_size=256)
        spec, chat = read(source)
        gc.disable()
        tracemalloc.start()
        try:
            procedure.calibrate(spec, quantize.RECIPES["int4"], chat, written(tmp_path / "text"), lambda _: None)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            gc.enable()

    assert peak(6) < 1.5 * peak(2)


def test_a_file_is_read_alike_in_any_encoding_and_its_text_counts(checkpoint, tmp_path):
    def bundle(file):
        return but_for_its_source(converters.convert(checkpoint, tmp_path / "b", quantize="int4", calibration=file))

    plain = bundle(written(tmp_path / "plain"))
    assert bundle(str(written(tmp_path / "marked", encoding="utf-8-sig", newline="\r\n"))) == plain
    assert bundle(written(tmp_path / "wide", encoding="utf-16", newline="\r\n")) == plain
    assert bundle(written(tmp_path / "other", TEXT[::-1])) != plain


def test_a_long_file_is_sampled_to_its_end_and_each_window_has_the_start_token(tmp_path):
    spec, chat = read(save_llama(tmp_path / "source", text={"template": None, "adds_start": True}))
    ids = text.read_text(spec.decoder, chat, written(tmp_path / "long", TEXT * 30 + "<think>"))
    assert ids.size <= 16 * LLAMA["intermediate_size"]
    assert set(ids[:, 0]) == {BOS}
    assert ids[-1, -1] not in ids[:, :-1]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"The ferry leaves.", {}, "too short to calibrate on"),
        (b" \n", {}, "is empty"),
        (b"\x89PNG\r\n\x1a\n\x00" * 900, {}, "is not UTF-8 or UTF-16 text"),
        (None, {}, "cannot read"),
        (TEXT.encode(), {"quantize": "int8"}, "only int4 is calibrated"),
        (None, {"calibration": None}, "calibration must be a path"),
    ],
    ids=["short", "empty", "binary", "absent", "int8", "None"],
)
def test_a_wrong_file_is_refused(checkpoint, tmp_path, content, options, message):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(edge.EdgeError, match=message):
        converters.convert(
            checkpoint, tmp_path / "b", **{"quantize": "int4", "calibration": tmp_path / "text"} | options
        )
    assert not (tmp_path / "b").exists()


def test_a_wrong_output_is_refused_before_any_work(checkpoint, tmp_path):
    seen = []
    with pytest.raises(edge.EdgeError, match="it is a folder"):
        converters.convert(checkpoint, tmp_path, quantize="int4", progress=lambda *n: seen.append(n))
    assert not seen


@pytest.mark.parametrize("stop_at", [0.01, 0.5, 0.99, None])
def test_nothing_is_left_behind_wherever_it_ends(checkpoint, tmp_path, home, monkeypatch, stop_at):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))

    def progress(done, total):
        if stop_at and done > stop_at * total:
            raise KeyboardInterrupt

    try:
        converters.convert(checkpoint, tmp_path / "b", quantize="int4", progress=progress)
    except KeyboardInterrupt:
        assert stop_at
    assert {path.name for path in tmp_path.rglob("*")} == ({"scratch"} if stop_at else {"scratch", "b"})


def test_a_missing_temporary_folder_is_an_error_with_a_cure(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(edge.EdgeError, match="TMPDIR"):
        converters.convert(checkpoint, tmp_path / "b", quantize="int4")


@pytest.mark.parametrize("settings", [{"max_position_embeddings": 8}, {"hidden_size": 48, "intermediate_size": 100}])
def test_a_short_context_and_widths_that_blocks_do_not_divide_are_taken(tmp_path, load, settings):
    source = save_llama(tmp_path / "source", **settings)
    ids = random_ids(7)
    assert mean_kl(reference_logits(source, ids), load(source, quantize="int4").session().logits(ids)) < 0.3


def test_whisper_gets_the_scale_search_and_a_note(tmp_path, caplog):
    source = save_whisper(tmp_path / "source")
    first, second = (
        converters.convert(source, tmp_path / str(on), quantize="int4", calibration=on) for on in (True, False)
    )
    assert first.read_bytes() == second.read_bytes()
    assert caplog.text.count("cannot be calibrated") == 1


def test_the_flags(tmp_path):
    file = written(tmp_path / "text")
    command = ["convert", OMNI, "-o", tmp_path / "a", "--quantize", "int4"]
    for flags, calibration in (["--calibration", file], file), (["--no-calibration"], False):
        _, errors = edge_command(*command, *flags)
        assert errors == f"Converting {OMNI}\n"
        expected = converters.convert(OMNI, tmp_path / "b", quantize="int4", calibration=calibration)
        assert (tmp_path / "a").read_bytes() == expected.read_bytes()
    assert "contradict" in edge_command(*command, "--calibration", file, "--no-calibration", status=2)[1]


@pytest.mark.parametrize(("kind", "absent"), [("int8", "converters.calibration"), ("int4", "torch")])
def test_a_conversion_imports_only_what_it_needs(checkpoint, tmp_path, kind, absent):
    script = "import sys, converters; converters.convert(*sys.argv[1:3], quantize=sys.argv[3]); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script, checkpoint, tmp_path / "b", kind], capture_output=True, check=True
    )
    assert absent not in done.stdout.decode().split()


@pytest.mark.models
def test_smollm2_in_int4_is_within_100_mb_and_nearer_to_float_than_q4_0(load):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    engine = load(model, quantize="int4")
    ids = engine.tokenize((ROOT / "benchmarks/fidelity.txt").read_text(encoding="utf-8"))[:1024]
    assert engine.path.stat().st_size <= 100e6
    assert mean_kl(reference_logits(model, ids), engine.session().logits(ids)) < 0.13  # 0.7 times Q4_0's
    reference.cache_clear()
    (reply,) = chat_in_litert_lm(engine.path, ["What is the capital of France?"], context=512)
    assert "Paris" in reply
