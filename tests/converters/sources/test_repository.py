"""Checkpoints from the Hub, and those that cannot be had or must not be trusted."""

import errno
import json
import pickle
import shutil
import time
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import converters
import edge
from edge import disk_cache
from tests.support.bundles import but_for_its_source
from tests.support.checkpoints import assert_close, edit_json, random_ids, save_llama
from tests.support.command import edge_command
from tests.support.hub import MODEL, NEW, OLD, serving
from tests.support.lora import save_adapter
from tests.support.multimodal import save_idefics3

INDEX = "model.safetensors.index.json"


@pytest.fixture
def hub(editable, tmp_path, monkeypatch):
    """A Hub on this machine, with `editable` as its one commit."""
    with serving(editable, tmp_path / "hub", monkeypatch) as hub:
        yield hub


@pytest.mark.parametrize(
    ("name", "advice"), [("owner/gated", "accept its terms"), ("owner/typo", "check the spelling")]
)
def test_a_repository_that_the_hub_withholds_gets_one_line_of_advice(hub, tmp_path, name, advice):
    _, error = edge_command("convert", name, "-o", tmp_path / "out.litertlm", status=2)
    assert advice in error
    assert "hf auth login" in error
    assert error.count("\n") == 1


@pytest.fixture
def refusal(tmp_path):
    def refusal():
        (line,) = edge_command("convert", "owner/model", "-o", tmp_path / "out.litertlm", status=2)[1].splitlines()
        return line

    return refusal


def test_a_token_that_is_refused_is_not_blamed_on_the_network(hub, refusal):
    hub.fails = lambda _: 403
    assert "check HF_TOKEN" in refusal()


def test_an_error_quotes_neither_a_token_nor_a_mirrors_password(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret\vpasted")
    with pytest.raises(edge.CheckpointError, match=r"Bearer \*{3}'\): check HF_TOKEN"):
        converters.convert(MODEL, tmp_path / "out.litertlm")
    monkeypatch.delenv("HF_TOKEN")
    mirror = huggingface_hub.constants.ENDPOINT.replace("://", "://me:secret@")
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", mirror)
    hub.fails = lambda _: 418
    with pytest.raises(edge.CheckpointError, match=r"http://\*{3}@127"):
        converters.convert(MODEL, tmp_path / "out.litertlm")


def test_a_repository_of_another_format_is_named_as_that(hub, tmp_path, refusal):
    hub.commits[OLD] = tmp_path / "other"
    hub.commits[OLD].mkdir()
    (tmp_path / "other/model.gguf").write_text("GGUF")
    assert "has no config.json" in refusal()


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("request_part", ["/revision/", "/tree/", "model.safetensors"])
def test_a_hub_that_is_busy_once_is_asked_again(hub, bundle, tmp_path, monkeypatch, status, request_part):
    monkeypatch.setattr("huggingface_hub.utils._http.time", Mock(wraps=time, sleep=Mock()))  # the client's own pauses
    turn = 2 if request_part == "model.safetensors" else 1  # the download, which follows the question for its size
    hub.fails = lambda path: status if request_part in path and hub.requests.count(path) == turn else None
    assert but_for_its_source(
        converters.convert(MODEL, tmp_path / "out.litertlm", quantize="none")
    ) == but_for_its_source(bundle)


def test_a_hub_that_is_busy_once_does_not_leave_us_with_an_earlier_commit(hub, checkpoint, bundle, tmp_path):
    hub.commits[OLD] = save_llama(tmp_path / "old", seed=1)
    huggingface_hub.snapshot_download(MODEL)
    hub.push(checkpoint)
    statuses = iter([503])
    hub.fails = lambda _: next(statuses, None)
    assert but_for_its_source(
        converters.convert(MODEL, tmp_path / "out.litertlm", quantize="none")
    ) == but_for_its_source(bundle)


def test_a_full_disk_is_not_blamed_on_the_network(tmp_path, monkeypatch):
    def snapshot_download(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    with pytest.raises(edge.StorageError, match=r"No space left.*HF_HOME"):
        converters.convert("owner/model", tmp_path / "out.litertlm")


def rename_shard(folder, name):
    shards = json.loads((folder / INDEX).read_text())["weight_map"]
    first = min(shards.values())
    edit_json(folder / INDEX, weight_map={key: name if shard == first else shard for key, shard in shards.items()})
    return folder / first


def test_all_files_come_from_one_commit_and_serve_again_offline(hub, bundle, tmp_path, monkeypatch):
    first = rename_shard(old := save_llama(tmp_path / "old", shard="200KB"), "part [1].safetensors")
    first.rename(old / "part [1].safetensors")
    hub.commits = {OLD: old, NEW: save_llama(tmp_path / "new", shard="200KB", seed=1)}
    hub.main = lambda: NEW if hub.served else OLD
    for name, offline in (("a.litertlm", "0"), ("b.litertlm", "1")):
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        _, log = edge_command("convert", "owner/model", "-o", tmp_path / name, "--quantize", "none")
        assert (log, but_for_its_source(tmp_path / name)) == ("Converting owner/model\n", but_for_its_source(bundle))
    snapshot = tmp_path / "hub/models--owner--model/snapshots" / OLD
    assert but_for_its_source(
        converters.convert(snapshot, tmp_path / "c.litertlm", quantize="none")
    ) == but_for_its_source(bundle)


@pytest.mark.parametrize("name", ["../weights", "{}/weights", "a\\..\\..\\weights", "C:weights", "", "a\0b", None])
def test_a_shard_outside_the_folder_is_refused(editable, tmp_path, load, name):
    (editable / "model.safetensors").rename(tmp_path / "weights")
    (editable / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": name and name.format(tmp_path)}}))
    with pytest.raises(edge.CheckpointError, match="not a file inside its folder"):
        load(editable)


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja", "model.safetensors"])
def test_a_git_lfs_pointer_is_named(editable, load, name):
    (editable / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    with pytest.raises(edge.CheckpointError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        load(editable)


@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja", "model.safetensors"])
def test_a_snapshot_that_was_copied_without_its_blobs_is_refused(editable, load, name):
    (editable / name).unlink()
    (editable / name).symlink_to("../../blobs/0123")
    with pytest.raises(edge.CheckpointError, match=f"{name} is a link to ../../blobs/0123, which is missing"):
        load(editable)


def test_a_folder_may_have_any_name(checkpoint, bundle, tmp_path, home):
    folder = shutil.copytree(checkpoint, tmp_path / "мои [v2] *模型* (1)")
    assert converters.convert(str(folder), folder / "a.litertlm", quantize="none").read_bytes() == bundle.read_bytes()
    edge.Engine(str(folder)).close()
    assert [entry.source for entry in disk_cache.entries() if entry.kind == disk_cache.MODEL] == [str(folder)]


class _Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_weights_are_refused_unread(editable, tmp_path, load):
    (editable / "model.safetensors").unlink()
    (editable / "pytorch_model.bin").write_bytes(pickle.dumps(_Trap(tmp_path / "ran")))
    with pytest.raises(edge.CheckpointError, match=r"never reads pickles.*save it again"):
        load(editable)
    assert not (tmp_path / "ran").exists()


def test_only_the_files_that_the_model_needs_are_fetched(hub, tmp_path):
    remote = hub.commits[OLD] = save_llama(tmp_path / "remote", shard="200KB")
    (remote / "consolidated.safetensors").write_bytes(b"a second copy of the weights")
    converters.convert(MODEL, tmp_path / "out.litertlm")
    assert hub.served == {path.name for path in remote.iterdir()} - {"consolidated.safetensors"}


def fetch_bare_model():
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        huggingface_hub.hf_hub_download(MODEL, name)


def fetch_bare_model_and_listing():
    huggingface_hub.snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors", "tokenizer.json"])


@pytest.mark.parametrize("fetch", [fetch_bare_model, fetch_bare_model_and_listing])
@pytest.mark.parametrize("trouble", ["offline", "503", "given as a path"])
def test_half_a_download_is_refused_until_it_is_whole(hub, bundle, tmp_path, fetch, trouble):
    fetch()
    source = hub.snapshot() if trouble == "given as a path" else MODEL
    hub.set_offline(trouble == "offline")
    hub.fails = lambda _: 503 if trouble == "503" else None
    output = tmp_path / "out.litertlm"
    with pytest.raises(edge.CheckpointError, match=r"chat_template.jinja.*generation_config.json.*`hf download owner/"):
        converters.convert(source, output)
    assert not output.exists()

    hub.set_offline(False)
    hub.fails = lambda _: None
    huggingface_hub.snapshot_download(MODEL)  # what `hf download` calls
    hub.set_offline()
    assert but_for_its_source(converters.convert(source, output, quantize="none")) == but_for_its_source(bundle)


def test_half_a_download_is_completed_online(hub, bundle, tmp_path):
    fetch_bare_model()
    assert but_for_its_source(
        converters.convert(MODEL, tmp_path / "out.litertlm", quantize="none")
    ) == but_for_its_source(bundle)


def test_weights_that_were_not_downloaded_are_named(hub, tmp_path):
    huggingface_hub.snapshot_download(MODEL, ignore_patterns="*.safetensors")
    hub.set_offline()
    with pytest.raises(edge.CheckpointError, match=r"cannot download model.safetensors of owner/model"):
        converters.convert(MODEL, tmp_path / "out.litertlm")


@pytest.mark.parametrize("shard", ["1GB", "200KB"])
def test_what_transformers_downloaded_converts_offline(hub, bundle, tmp_path, shard):
    hub.commits[OLD] = save_llama(tmp_path / "remote", shard=shard)
    transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    transformers.AutoTokenizer.from_pretrained(MODEL)
    hub.set_offline()
    for source in (MODEL, hub.snapshot()):
        output = converters.convert(source, tmp_path / "out.litertlm", quantize="none")
        assert but_for_its_source(output) == but_for_its_source(bundle)


def test_a_processor_that_transformers_downloaded_converts_offline(hub, tmp_path):
    remote = hub.commits[OLD] = save_idefics3(tmp_path / "remote")
    transformers.AutoModelForImageTextToText.from_pretrained(MODEL)
    transformers.AutoProcessor.from_pretrained(MODEL, backend="pil")
    hub.set_offline()
    expected = but_for_its_source(converters.convert(remote, tmp_path / "a.litertlm"))
    assert but_for_its_source(converters.convert(MODEL, tmp_path / "b.litertlm")) == expected


def test_half_an_adapter_is_refused(hub, checkpoint, tmp_path):
    save_adapter(checkpoint, tmp_path / "adapter")
    hub.commits[OLD] = tmp_path / "adapter"
    shutil.copy(checkpoint / "chat_template.jinja", tmp_path / "adapter")
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        huggingface_hub.hf_hub_download(MODEL, name)
    hub.set_offline()
    with pytest.raises(edge.CheckpointError, match=r"only part of owner/model.*chat_template.jinja"):
        converters.convert(checkpoint, tmp_path / "out.litertlm", lora=MODEL)


def add_single_file(folder, other):
    shutil.copy(other, folder / "model.safetensors")


def name_another_file(folder, other):
    (folder / "tuned").mkdir()
    shutil.copy(other, folder / "tuned/new.safetensors")
    edit_json(folder / "config.json", transformers_weights="tuned/new.safetensors")


def name_another_index(folder, other):
    shutil.copy(other, folder / "new.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(other), "new.safetensors")}
    (folder / "new.safetensors.index.json").write_text(json.dumps(index))
    edit_json(folder / "config.json", transformers_weights="new.safetensors.index.json")


def repeat_tensors_in_the_last_shard(folder, other):
    save_file(load_file(other), max(folder.glob("model-*")), {"format": "pt"})


@pytest.mark.parametrize("on_hub", [False, True], ids=["folder", "hub"])
@pytest.mark.parametrize(
    "change", [add_single_file, name_another_file, name_another_index, repeat_tensors_in_the_last_shard]
)
def test_of_two_sets_of_weights_that_of_transformers_is_taken(hub, checkpoint, tmp_path, load, change, on_hub):
    folder = hub.commits[OLD] = save_llama(tmp_path / "remote", shard="200KB", seed=1)
    change(folder, checkpoint / "model.safetensors")
    source = MODEL if on_hub else folder
    ids = random_ids(12)
    ours = load(source).session().logits(ids)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source)(torch.tensor([ids])).logits[0]
    assert_close(ours, theirs.detach().numpy())


@pytest.mark.parametrize("name", ["../model.safetensors", "pytorch_model.bin", "absent.safetensors", 3])
def test_weights_that_the_config_names_wrongly_are_refused(editable, load, name):
    shutil.copy(editable / "model.safetensors", editable.parent)
    shutil.copy(editable / "model.safetensors", editable / "pytorch_model.bin")
    edit_json(editable / "config.json", transformers_weights=name)
    with pytest.raises(edge.CheckpointError, match="has transformers_weights = "):
        load(editable)


def test_an_adapter_beside_a_whole_model_is_neither_dropped_nor_merged_unasked(checkpoint, editable, bundle, load):
    save_adapter(checkpoint, editable)
    with pytest.raises(edge.CheckpointError, match=r"and an adapter.*--lora .*--ignore-setting adapter_config.json"):
        load(editable)
    assert but_for_its_source(load(editable, ignore_settings=["adapter_config.json"]).path) == but_for_its_source(
        bundle
    )
    ids = random_ids(12)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(editable)(torch.tensor([ids])).logits[0]
    assert_close(load(editable, lora=editable).session().logits(ids), theirs.detach().numpy())
