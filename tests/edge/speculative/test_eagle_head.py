"""EAGLE heads: their conversion, and their logits against torch."""

import shutil

import numpy as np
import pytest
import torch

import converters
import edge
from converters.quantize import RECIPES
from converters.sources import hub
from edge.executor import Executor
from edge.speculative.eagle_head import EagleCache, EagleHead
from tests.support.checkpoints import assert_close, edit_json, mean_kl, random_ids, reference, save_llama
from tests.support.completions import QUESTIONS, completion
from tests.support.eagles import TAPS, random_head
from tests.support.families import save_published
from tests.support.litert_lm import in_litert_lm

IDS = random_ids(80)
SOME = range(3, 448, 7)
THIRD = {"taps": [0, 1], TAPS: [1, 0], "drafted": SOME}
HEADS = {  # the model's family, the head's settings, and the converter's options
    "first": ("Llama 3.2", {}, {}),
    "first, no bias, two layers": ("Qwen3", {"bias": False, "num_hidden_layers": 2}, {"dynamic": True}),
    "first, own tables": ("Qwen2.5", {"own": ["embed_tokens", "lm_head"], "qkv_bias": True, "model_type": "qwen2"}, {}),
    "first, scaled model": ("Granite 3", {}, {"separate_embedder": True}),
    "third": ("Mistral 0.3", {"taps": [2, 4, 5], "drafted": SOME}, {}),
    "third, whole vocabulary": ("Gemma 3", {"taps": [0, 1, 3], TAPS: [3, 0, 1], "num_hidden_layers": 2}, {}),
    "third, own width": (
        "Qwen3",
        {"taps": [1, 2, 3], "eagle_config": {TAPS: [0, 1, 2], "use_aux_hidden_state": True}, "drafted": SOME}
        | {"own": ["embed_tokens"], "hidden_size": 48, "target_hidden_size": 64},
        {"separate_embedder": True},
    ),
}


def head_logits(engine, cuts):
    """After each cut of the prompt, and then for two levels of a tree."""
    executor = Executor(engine._model.decoder)
    executor.prefill(IDS[:-1])
    cache, start, rows = EagleCache(EagleHead(executor.decoder)), 0, []
    for end in cuts:
        prediction = cache.follow(start, executor.activations[start:end], IDS[start + 1 : end + 1])
        start, rows = end, [*rows, prediction.logits[0].copy()]
    prediction = cache.draft(prediction.hidden[[0, 0, 0]], [10, 11, 12], [(), (), ()])
    rows += list(prediction.logits.copy())
    return np.array([*rows, *cache.draft(prediction.hidden[[2, 0, 2]], [13, 14, 15], [(2,), (0,), (2,)]).logits])


def expected_logits(head, cuts):
    paths = [[10], [11], [12], [12, 13], [10, 14], [12, 15]]
    return np.array([*head.prompt_logits(IDS)[np.subtract(cuts, 1)], *(head.logits_after(IDS, path) for path in paths)])


@pytest.mark.parametrize("name", HEADS)
def test_logits_are_those_of_torch_also_in_the_rotated_basis(tmp_path, load, monkeypatch, name):
    family, settings, options = HEADS[name]
    source = save_published(tmp_path / "source", family, num_hidden_layers=8 if name == "third" else 4)
    head, cuts = random_head(reference(source), **settings), [1, 2, 3, 8, 9, 60, 70, 79]
    folder = head.save(tmp_path / "head", "model.safetensors" if "own" in name else "pytorch_model.bin")
    monkeypatch.setitem(RECIPES, "int8", RECIPES["none"])
    for quantize in ("none", "int8"):
        engine = load(source, drafter=folder, quantize=quantize, **options)
        assert_close(head_logits(engine, cuts), expected_logits(head, cuts))
        assert EagleHead(engine._model.decoder).token_ids.tolist() == head.token_ids.tolist()


@pytest.mark.parametrize("settings", [{}, THIRD], ids=["first", "third"])
def test_the_interpreter_gives_them_too_from_a_prompt_in_chunks(checkpoint, tmp_path, load, settings):
    head = random_head(reference(checkpoint), **settings)
    path = load(checkpoint, drafter=head.save(tmp_path / "head")).path
    with edge.Engine(path, threads=1, backend="tflite", prefill_chunk_size=7) as engine:
        assert_close(head_logits(engine, [30, 79]), expected_logits(head, [30, 79]))


@pytest.mark.parametrize("settings", [{}, THIRD], ids=["first", "third"])
@pytest.mark.parametrize("quantize", ["int8", "int4", "int4-fast"])
def test_a_head_leaves_the_model_as_it_is_here_and_in_litert_lm(checkpoint, tmp_path, load, settings, quantize):
    head, options = (
        random_head(reference(checkpoint), **settings),
        {"quantize": quantize, "calibration": quantize == "int4-fast"},
    )
    engine, plain = load(checkpoint, drafter=head.save(tmp_path / "head"), **options), load(checkpoint, **options)
    sessions = engine.session(), plain.session()
    for session in sessions:
        session.prefill(IDS[:50])
    np.testing.assert_array_equal(*(session.logits(IDS[50:]) for session in sessions))
    with in_litert_lm(engine.path) as phone:
        assert completion(phone, QUESTIONS[1]) == completion(plain, QUESTIONS[1])
    if quantize == "int8":
        assert mean_kl(expected_logits(head, [9, 79]), head_logits(engine, [9, 79])) < 0.01


def test_the_placeholder_length_divides_no_dimension_of_the_head(checkpoint, tmp_path, load):
    folder = random_head(reference(checkpoint), intermediate_size=2 * 131).save(tmp_path / "head")
    engine = load(checkpoint, drafter=folder, context=128)
    assert engine._model.decoder.tensors.length == 137
    with in_litert_lm(engine.path, context=64) as phone:
        assert completion(phone, QUESTIONS[0]) == completion(engine, QUESTIONS[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_rounded_copy_of_the_embeddings_is_not_stored_again(checkpoint, tmp_path, load, dtype):
    head, table = random_head(reference(checkpoint)), reference(checkpoint).get_input_embeddings().weight.data
    more = {"embed_tokens.weight": table.to(dtype), "layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}
    folders = head.save(tmp_path / "bare"), head.save(tmp_path / "full", change=lambda tensors: tensors | more)
    bare, full = (load(checkpoint, drafter=folder, quantize="int8").path.read_bytes() for folder in folders)
    assert bare == full


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_the_pickle_is_downloaded_only_where_there_is_nothing_else(checkpoint, tmp_path, load, monkeypatch, file):
    remote, asked = random_head(reference(checkpoint)).save(tmp_path / "remote", file), []
    (local := tmp_path / "local").mkdir()

    def download(_, files, commit=None, revision=None):
        asked.extend(files)
        for name in set(files) & {file, "config.json"}:
            shutil.copy(remote / name, local)
        return local

    monkeypatch.setattr(hub, "download", download)
    assert "eagle_draft" in load(checkpoint, drafter="owner/head")._model.decoder.graph.signatures
    assert ("pytorch_model.bin" in asked) == file.endswith(".bin")


def replacing(name, value):
    return lambda tensors: {key: tensor for key, tensor in (tensors | {name: value}).items() if tensor is not None}


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        ({"hidden_size": 32}, dict, "hidden_size = 32, but the model's is 64: use a head that was trained for"),
        ({"target_hidden_size": 32}, dict, "target_hidden_size = 32, but the model's is 64"),
        ({"vocab_size": 500}, dict, "vocab_size = 500, but the model's is 448"),
        ({TAPS: None}, dict, "needs 7 layers, but the model has 2"),
        ({TAPS: [0, 2]}, dict, "distinct layers from 0 to 1"),
        ({TAPS: [1, 1]}, dict, "distinct layers"),
        ({TAPS: [1]}, dict, r"fc.weight has shape \[64, 128\]"),
        ({"norm_before_residual": True}, dict, "supports only false"),
        ({"fc_norm": True}, dict, "does not know: fc_norm"),
        ({"model_type": "gpt2"}, dict, "or an EAGLE head"),
        ({}, replacing("d2t", None), "lacks the weight d2t"),
        ({}, replacing("d2t", torch.full([len(SOME)], 400)), "distinct tokens below 448"),
        ({}, replacing("d2t", -torch.arange(len(SOME))), "distinct tokens"),
        ({}, replacing("d2t", torch.zeros(len(SOME))), "should hold integers"),
        ({}, replacing("norm.weight", torch.full([64], torch.nan)), "NaN"),
        ({}, replacing("norm.weight", torch.ones(64, dtype=torch.int8)), "stored as int8"),
        ({}, replacing("midlayer.self_attn.q_norm.weight", torch.ones(12)), "does not account for"),
        ({}, lambda tensors: {"module": dict(tensors)}, "only tensors by name"),
        ({}, replacing("hook", print), "calls for '__builtin__.print'"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_head_that_does_not_fit_is_refused(checkpoint, tmp_path, config, change, message):
    folder = random_head(reference(checkpoint), **THIRD).save(tmp_path / "head", change=change)
    edit_json(folder / "config.json", **config)
    with pytest.raises(edge.CheckpointError, match=message):
        converters.convert(checkpoint, tmp_path / "out.litertlm", drafter=folder)
    assert list(tmp_path.iterdir()) == [folder]


def test_a_model_or_an_empty_folder_is_not_taken_for_a_head(checkpoint, tmp_path, load):
    other = save_llama(tmp_path / "other")
    with pytest.raises(edge.CheckpointError, match="not an EAGLE head: a smaller model drafts through --draft-model"):
        load(checkpoint, drafter=other)
    (other / "model.safetensors").unlink()
    with pytest.raises(edge.CheckpointError, match=r"neither model\.safetensors nor pytorch_model\.bin"):
        load(checkpoint, drafter=other)
