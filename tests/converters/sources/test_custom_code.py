"""Checkpoints that transformers would run with code of their own."""

import re
import shlex
import shutil

import pytest
import transformers

import converters
import edge
from tests.support.bundles import but_for_its_source
from tests.support.checkpoints import LLAMA, edit_json, save_tokenizer
from tests.support.command import edge_command
from tests.support.hub import serving
from tests.support.multimodal import save_idefics3

PHI = {"AutoConfig": "configuration_phi3.Phi3Config", "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}


@pytest.mark.parametrize(
    ("file", "auto_map"),
    [
        ("config.json", {"AutoModelForCausalLM": "own.Gated"}),
        ("config.json", {"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"}),
        ("config.json", {"AutoModelForCausalLM": "owner/code--own.Gated"}),
        ("config.json", {"AutoModel": "own.Bidirectional"}),
        ("config.json", {"AutoConfig": "own.Config"}),
        ("config.json", PHI),
        ("tokenizer_config.json", {"AutoTokenizer": ["own.Tokenizer", None]}),
        ("tokenizer_config.json", [None, "own.Tokenizer"]),
    ],
)
def test_custom_code_is_refused_unless_ignored(editable, bundle, load, file, auto_map):
    edit_json(editable / file, auto_map=auto_map)
    with pytest.raises(edge.CheckpointError, match=r"code of its own.*--ignore-setting auto_map"):
        load(editable)
    assert but_for_its_source(load(editable, ignore_settings=["auto_map"]).path) == but_for_its_source(bundle)


def test_a_processors_custom_code_is_refused(tmp_path, load):
    source = save_idefics3(tmp_path / "source")
    edit_json(source / "processor_config.json", auto_map={"AutoProcessor": "own.Processor"})
    with pytest.raises(edge.CheckpointError, match=r"auto_map names 'own.Processor'"):
        load(source)


def test_code_for_another_task_does_not_matter(editable, bundle, load):
    edit_json(editable / "config.json", auto_map={"AutoModelForTokenClassification": "own.Tagger"})
    assert load(editable).path.read_bytes() == bundle.read_bytes()


def test_a_classifier_is_refused(tmp_path, load):
    config = transformers.LlamaConfig(**LLAMA | {"tie_word_embeddings": True})
    transformers.LlamaForSequenceClassification(config).save_pretrained(tmp_path / "source")
    save_tokenizer(tmp_path / "source")
    with pytest.raises(edge.CheckpointError, match=r"score.weight"):
        load(tmp_path / "source")


def test_the_refusal_gives_one_command_that_works_and_no_code_runs(editable, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = editable.rename(tmp_path / "my model")
    (source / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (source / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(source / "config.json", auto_map={"AutoModelForCausalLM": "own.Model"}, gates=2)
    edit_json(source / "tokenizer_config.json", fast_tokenizer_files=["tokenizer.4.0.json"])
    (line,) = edge_command("run", source, "--prompt", "Hi", status=2)[1].splitlines()
    command = shlex.split(re.search(r"run `edge (.*)`$", line)[1])
    assert {"gates", "auto_map", "custom_generate", "fast_tokenizer_files"} <= set(command)
    edge_command(*command)
    with edge.Engine("model.litertlm") as engine:
        assert engine.conversation().send("Who is there?", max_tokens=1).token_ids
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Phi3Config(**sizes, vocab_size=LLAMA["vocab_size"], pad_token_id=0, eos_token_id=1)
    transformers.Phi3ForCausalLM(config).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


@pytest.mark.parametrize(
    ("hub_id", "prefix", "has_module", "is_stock"),
    [
        ("microsoft/Phi-4-mini-instruct", "", True, True),
        ("owner/Phi-4-mini-tuned", "", True, False),
        (None, "microsoft/Phi-3.5-mini-instruct--", False, True),
        (None, "owner/Phi-3.5-mini-tuned--", False, False),
        (None, "", False, True),
        (None, "", True, False),
    ],
)
def test_phis_code_is_stock_where_it_cannot_have_been_edited(
    phi, tmp_path, monkeypatch, hub_id, prefix, has_module, is_stock
):
    folder = shutil.copytree(phi, tmp_path / "phi")
    auto_map = {role: prefix + name for role, name in PHI.items()}
    edit_json(folder / "config.json", auto_map=auto_map | {"AutoTokenizer": "Xenova/gpt-4o"})
    if has_module:
        (folder / "modeling_phi3.py").write_text("class Phi3ForCausalLM: ...")
    with serving(folder, tmp_path / "hub", monkeypatch):
        if is_stock:
            assert converters.convert(hub_id or folder, tmp_path / "out.litertlm").exists()
        else:
            with pytest.raises(edge.CheckpointError, match="--ignore-setting auto_map"):
                converters.convert(hub_id or folder, tmp_path / "out.litertlm")
