"""`edge check` passes what is right, fails what is wrong, and says why."""

import dataclasses
import importlib.util
import json
import math
import tempfile
import tracemalloc

import numpy as np
import pytest
import torch

import converters
import edge
from converters.check import check, procedure
from converters.check.passages import read_text
from converters.check.scoring import ScoreTotals
from converters.templates import make_portable
from tests.support.checkpoints import (
    BOS,
    END,
    PAD,
    PROSE,
    TEMPLATE,
    byte_fallback_tokenizer,
    edit_json,
    mean_kl,
    reference_logits,
    save_llama,
    save_tokenizer,
)
from tests.support.command import edge_command, edge_json
from tests.support.families import save_published
from tests.support.lora import save_adapter
from tests.support.multimodal import OMNI, save_gemma3, save_idefics3
from tests.support.paths import FIXTURES
from tests.support.whisper import save_whisper

REFERENCES = ["transformers", "graph"]
MEDIA = {"image": str(OMNI.with_name("image.png")), "audio": str(OMNI.with_name("audio.wav"))}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text(PROSE * 2)
    return str(path)


@pytest.fixture
def run(text):
    threads = torch.get_num_threads()
    yield lambda bundle, source, **options: check(bundle, str(source), **{"text": text, "threads": 1} | options)
    torch.set_num_threads(threads)


@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
def test_the_right_source_passes_and_other_weights_or_rotary_settings_fail(run, checkpoint, tmp_path, quantize):
    bundle = converters.convert(checkpoint, tmp_path / "b", quantize=quantize)
    other = save_llama(tmp_path / "other", seed=1)
    turned = save_llama(tmp_path / "turned", rope_parameters={"rope_type": "default", "rope_theta": 500_000.0})
    for reference in REFERENCES:
        report = run(bundle, checkpoint, reference=reference)
        assert (report.failures, report.tokenizer.agrees, report.template.agrees) == ([], True, True)
        assert report.litert_lm.agrees
        assert report.scores["text"].quantization == quantize
        for source, others in ((other, []), (turned, ["the rotary table differs"])):
            failure, *rest = run(bundle, source, reference=reference).failures
            assert ("mean KL" in failure, rest) == (True, others)


def test_an_int8_cache_excuses_rounding_in_a_float_bundle(run, checkpoint, tmp_path):
    report = run(converters.convert(checkpoint, tmp_path / "b", quantize="none", kv_cache_type="int8"), checkpoint)
    assert report.failures == []
    assert 1e-5 < report.scores["text"].mean_kl < 1e-3


def test_a_rotary_setting_that_int4_would_hide_fails(run, checkpoint, tmp_path):
    bundle = converters.convert(checkpoint, tmp_path / "b", quantize="int4")
    turned = save_llama(tmp_path / "turned", rope_parameters={"rope_type": "default", "rope_theta": 10_500.0})
    assert run(bundle, turned).failures == ["the rotary table differs"]


def test_the_figures_are_those_of_the_whole_logits(run, checkpoint, tmp_path):
    bundle = converters.convert(checkpoint, tmp_path / "b", quantize="int4")
    with edge.Engine(bundle, threads=1) as engine:
        ids = engine.tokenize(PROSE * 2)
        actual = engine.session().logits(ids)
        expected = reference_logits(checkpoint, ids)
    scores = run(bundle, checkpoint).scores["text"]
    assert scores.positions == len(ids) > 64
    assert scores.mean_kl == pytest.approx(mean_kl(expected, actual), rel=0.01)
    assert scores.worst_kl == pytest.approx(max(map(mean_kl, expected, actual)), rel=0.05)
    worst = int(np.argmax(list(map(mean_kl, expected, actual))))
    assert scores.worst.position == worst
    assert scores.worst.after in PROSE * 2
    assert scores.top1_agreement == pytest.approx(np.mean(actual.argmax(-1) == expected.argmax(-1)), abs=0.02)
    for found, logits in ((scores.perplexity, actual), (scores.reference_perplexity, expected)):
        loss = torch.nn.functional.cross_entropy(torch.tensor(logits[:-1]), torch.tensor(ids[1:]))
        assert found == pytest.approx(math.exp(loss), rel=0.01)


def test_logits_that_are_not_finite_never_pass():
    totals = ScoreTotals()
    logits = np.zeros((2, 4), np.float32)
    totals.add(logits, logits + np.float32([[0], [np.nan]]), [1, 1, 1], 0)
    scores = totals.scores(1, "none", 1e9, str)
    assert (scores.passed, scores.mean_kl, scores.worst_kl, scores.perplexity) == (False, None, None, None)


@pytest.mark.parametrize("reference", REFERENCES)
def test_another_tokenizer_or_template_fails_at_its_first_difference(run, bundle, editable, reference):
    save_tokenizer(editable, template=TEMPLATE.replace("assistant", "model"))
    report = run(bundle, editable, reference=reference)
    assert report.failures == ["the chat template differs"]
    assert "the bundle has 'assistant\\n' and the reference 'model\\n'" in report.template.difference

    save_tokenizer(editable, template=TEMPLATE.replace("message['content']", "message['content'] | trim"))
    assert run(bundle, editable, reference=reference).failures == ["the chat template differs"]

    save_tokenizer(editable, byte_fallback_tokenizer())
    report = run(bundle, editable, reference=reference)
    assert (report.failures, report.tokenizer.difference[:10]) == (["the tokenizer differs"], "at token 0")


@pytest.mark.parametrize(
    "loop",
    [
        "{% for message in messages if message.role != 'system' %}",
        "{% for message in messages %}{{ raise_exception('no') if (message.role == 'user') != loop.index is odd }}",
    ],
    ids=["drops it", "wants turns to alternate"],
)
def test_a_template_with_no_system_message_passes_against_itself_only(run, bundle, editable, load, loop):
    save_tokenizer(editable, template=TEMPLATE.replace("{% for message in messages %}", loop))
    report = run(load(editable).path, editable)
    assert (report.failures, report.litert_lm.difference) == ([], None)
    assert run(bundle, editable).failures == ["the chat template differs"]


def test_a_rare_token_a_start_token_and_a_missing_template_count(run, bundle, editable):
    definition = json.loads((editable / "tokenizer.json").read_text())
    vocabulary = definition["model"]["vocab"]
    vocabulary["Ā"], vocabulary["ā"] = vocabulary["ā"], vocabulary["Ā"]  # the bytes 0 and 1
    edit_json(editable / "tokenizer.json", model=definition["model"])
    assert "in the bundle, and" in run(bundle, editable).tokenizer.difference
    save_tokenizer(editable, adds_start=True)
    assert "a text begins with" in run(bundle, editable).tokenizer.difference
    (editable / "chat_template.jinja").unlink()
    assert run(bundle, editable).template.difference == "only the bundle has a chat template"


def test_a_start_token_that_only_the_bundle_adds_counts(run, checkpoint, editable, tmp_path):
    save_tokenizer(editable, adds_start=True)
    report = run(converters.convert(editable, tmp_path / "b.litertlm", quantize="none"), checkpoint)
    assert report.tokenizer.difference == f"a text begins with [{BOS}] in the bundle, and with [] in the source"


def test_a_tokenizer_class_that_departs_from_the_file_gets_a_note(run, editable, tmp_path):
    edit_json(editable / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", unk_token="<pad>")
    report = run(converters.convert(editable, tmp_path / "b.litertlm"), editable)
    assert (report.failures, len(report.notes)) == ([], 1)
    assert "follows tokenizer.json" in report.notes[0]


def test_another_vocabulary_size_fails(run, bundle, tmp_path):
    report = run(bundle, save_llama(tmp_path / "wider", vocab_size=512))
    assert (report.failures, report.scores) == (["the bundle has 448 tokens, and the source 512"], {})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "text").write_bytes("Two\r\ncafés 🙂\r\n".encode(encoding))
    assert read_text(str(tmp_path / "text")) == "Two\ncafés 🙂\n"


def test_a_long_text_is_read_whole_in_windows(run, tmp_path):
    source = save_llama(tmp_path / "source", text={"adds_start": True, "template": None})
    bundle = converters.convert(source, tmp_path / "b", quantize="none", context=16)
    with edge.Engine(bundle) as engine:
        count = len(engine.tokenize(PROSE * 2))
    report = run(bundle, source)
    scores = report.scores["text"]
    windows = math.ceil(count / 15)
    assert (scores.windows, scores.positions) == (windows, count + windows)
    assert (report.failures, report.template.agrees) == ([], None)


def test_the_rotary_switch_may_fall_between_two_pieces(run, tmp_path):
    source = save_published(tmp_path / "source", "Phi-4-mini")
    edit_json(source / "config.json", original_max_position_embeddings=80)
    report = run(converters.convert(source, tmp_path / "b", quantize="none"), source)
    assert (report.failures, report.rotary.agrees, report.scores["text"].positions > 80) == ([], True, True)


def test_a_large_vocabulary_is_compared_in_pieces(run, tmp_path, monkeypatch):
    source = save_llama(tmp_path / "source", vocab_size=32_768)
    bundle = converters.convert(source, tmp_path / "b")
    whole = 4 * 32_768 * 1500
    spooled = run(bundle, source, text=None)
    monkeypatch.setattr(procedure, "_MOST_SPOOLED", 0)
    tracemalloc.start()
    try:
        assert run(bundle, source, text=None) == spooled
        assert tracemalloc.get_traced_memory()[1] < whole / 4
    finally:
        tracemalloc.stop()
    assert spooled.scores["text"].positions > 1500


def test_without_transformers_the_float_graph_serves_and_leaves_nothing(run, tmp_path, home, monkeypatch):
    bundle = converters.convert(OMNI, tmp_path / "b")
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "torch" else find(name, *rest))
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    report = run(bundle, OMNI, **MEDIA)
    assert (report.reference, report.failures, list(report.scores)) == ("float graph", [], ["text", "image", "audio"])
    assert all(text in report.notes[0] for text in ("cannot prove", "edge-lm[check]"))
    assert {json.loads(note.read_text())["source"] for note in home.glob("*.json")} == {str(bundle)}
    assert not list(tmp_path.glob("tmp*/*"))
    with pytest.raises(edge.UsageError, match="needs torch"):
        run(bundle, OMNI, reference="transformers")


@pytest.mark.parametrize(("fixture", "media"), [("gemma4-ple", {}), ("gemma4-omni", MEDIA)])
def test_googles_bundles_pass(run, fixture, media):
    report = run(FIXTURES / fixture / "model.litertlm", FIXTURES / fixture / "checkpoint", **media)
    assert (report.failures, list(report.scores), report.rotary.agrees) == ([], ["text", *media], True)


@pytest.mark.parametrize("save", [save_gemma3, save_idefics3])
def test_pictures_go_through_the_processor_of_transformers(run, tmp_path, save):
    source = save(tmp_path / "source")
    bundle = converters.convert(source, tmp_path / "b", quantize="none")
    assert run(bundle, source, image=MEDIA["image"]).failures == []
    settings = json.loads((source / "processor_config.json").read_text())["image_processor"]
    edit_json(source / "processor_config.json", image_processor=settings | {"image_mean": [0.1, 0.9, 0.2]})
    (failure,) = run(bundle, source, image=MEDIA["image"]).failures
    assert "on the image" in failure
    assert any("--image" in note for note in run(bundle, source).notes)


def test_a_bundle_whose_first_message_fails_in_litert_lm_fails(run, checkpoint, tmp_path, monkeypatch):
    """This template works in jinja2, and LiteRT-LM's engine lacks the method."""
    unportable = TEMPLATE.replace("message['content']", "message['content'].expandtabs()")
    monkeypatch.setattr("converters.portability.make_portable", with_source(unportable))
    report = run(converters.convert(checkpoint, tmp_path / "b"), checkpoint)
    assert report.failures == ["it does not run in LiteRT-LM as it does in edge-lm"]
    assert "expandtabs" in report.litert_lm.difference


def test_a_second_turn_that_differs_in_litert_lm_fails(run, checkpoint, tmp_path, monkeypatch):
    as_it_came = TEMPLATE.replace("message['content']", "message['content'][0]['text']")
    monkeypatch.setattr("converters.portability.make_portable", with_source(as_it_came))
    report = run(converters.convert(checkpoint, tmp_path / "b"), checkpoint)
    assert (report.passed, report.litert_lm.difference[:9]) == (False, "in turn 2")


def test_a_turn_that_fits_only_in_edge_lm_fails(run, tmp_path):
    """Its one prefill takes half of the context, and LiteRT-LM begins no turn in less room."""
    source = save_gemma3(tmp_path / "source")
    report = run(converters.convert(source, tmp_path / "b", quantize="none", context=128), source)
    assert (report.passed, "no room" in report.litert_lm.difference) == (False, True)


def with_source(template):
    return lambda *arguments: dataclasses.replace(make_portable(*arguments), source=template)


def test_a_token_at_which_litert_lm_does_not_stop_fails(run, bundle, editable):
    edit_json(editable / "generation_config.json", eos_token_id=[END, PAD])
    assert run(bundle, editable).litert_lm.difference == "it does not stop at '<pad>'"


def test_without_litert_lm_a_note_says_that_it_did_not_run(run, bundle, checkpoint, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *more: (name != "litert_lm" and find(name, *more)) or None
    )
    report = run(bundle, checkpoint)
    assert (report.passed, report.litert_lm.agrees) == (True, None)
    assert "edge-lm[litert-lm]" in report.notes[-1]


def test_smolvlm2_is_checked_without_the_packages_that_its_videos_need(run, tmp_path):
    source = save_idefics3(tmp_path / "source", kind="smolvlm")
    edit_json(source / "processor_config.json", processor_class="SmolVLMProcessor")
    report = run(converters.convert(source, tmp_path / "b", quantize="none"), source, image=MEDIA["image"])
    assert (report.failures, list(report.scores)) == ([], ["text", "image"])


def test_a_picture_with_another_number_of_tokens_fails(run, tmp_path):
    bundle = converters.convert(save_idefics3(tmp_path / "tiled"), tmp_path / "b", quantize="none")
    report = run(bundle, save_idefics3(tmp_path / "whole", do_image_splitting=False), image=MEDIA["image"])
    assert (report.failures, list(report.scores)) == (["the chat template differs"], ["text"])
    assert report.template.difference.startswith("with the image")


@pytest.mark.parametrize("reference", REFERENCES)
def test_a_merged_adapter_must_be_named(run, bundle, checkpoint, tmp_path, reference):
    save_adapter(checkpoint, adapter := tmp_path / "adapter", target_modules=["q_proj", "down_proj"])
    merged = converters.convert(checkpoint, tmp_path / "b", quantize="none", lora=adapter)
    assert run(merged, checkpoint, lora=str(adapter), reference=reference).failures == []
    assert run(merged, checkpoint, reference=reference).failures
    assert run(bundle, checkpoint, lora=str(adapter), reference=reference).failures


def test_a_checkpoints_own_code_is_not_run(run, bundle, editable, tmp_path):
    (editable / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(editable / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    report = run(bundle, editable)
    assert report.failures == []
    assert any("'own.Model'. So the reference is the stock model" in note for note in report.notes)
    assert not (tmp_path / "ran").exists()


def test_mistakes_are_errors_and_not_verdicts(run, bundle, editable, tmp_path):
    files = {"empty": b" \n", "latin": b"caf\xe9 au lait", "short": b"a"}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    for options, message in [
        ({"text": str(tmp_path / "absent")}, "cannot read"),
        ({"text": str(tmp_path / "empty")}, "is empty"),
        ({"text": str(tmp_path / "latin")}, "UTF-8"),
        ({"text": str(tmp_path / "short")}, "single token"),
        ({"image": MEDIA["image"]}, "takes no image"),
        ({"max_kl": math.nan}, "--max-kl"),
        ({"lora": str(tmp_path)}, "adapter_config.json"),
    ]:
        with pytest.raises(edge.EdgeError, match=message):
            run(bundle, editable, **options)
    whisper = save_whisper(tmp_path / "whisper")
    with pytest.raises(edge.UsageError, match="only transcribes speech"):
        run(converters.convert(whisper, tmp_path / "b"), whisper, audio=MEDIA["audio"])
    (editable / "model.safetensors").rename(editable / "pytorch_model.bin")
    with pytest.raises(edge.CheckpointError, match="pickles"):
        run(bundle, editable)


def test_the_exit_status_suits_a_pipeline(checkpoint, tmp_path):
    command = ("check", converters.convert(checkpoint, tmp_path / "b"), "--threads", 1, "--against")
    output, errors = edge_command(*command, checkpoint)
    assert (output.split()[:2], output.splitlines()[-1], errors) == (["Reference", "transformers"], "Passed.", "")
    report = edge_json(*command, checkpoint, "--reference", "graph", "--max-kl", 1e-6, status=1)
    assert (report["passed"], report["max_kl"], report["image"]) == (False, 1e-6, None)
    assert 1e-6 < report["mean_kl"] < report["worst_kl"]
    assert report["tokenizer"] == {"agrees": True, "difference": None}
    output, errors = edge_command(*command, tmp_path / "absent", status=2)
    assert (output, errors.count("\n")) == ("", 1)


@pytest.mark.models
@pytest.mark.parametrize(("quantize", "meaning"), [("int8", "as good"), ("int4", "noticeably worse")])
def test_smollm2_passes_with_its_own_splitting_of_digits(run, tmp_path, quantize, meaning):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    plain = {"calibration": False, "lora_rank": 1}  # the rounding that the limits must admit
    report = run(converters.convert(model, tmp_path / "b", quantize=quantize, **plain), model, text=None)
    assert (report.reference, report.failures) == ("transformers", [])
    assert "follows tokenizer.json" in report.notes[0]
    assert meaning in report.scores["text"].meaning
