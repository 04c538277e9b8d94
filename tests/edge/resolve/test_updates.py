"""A model that is run by name follows its folder or its repository, and never waits long for the Hub."""

import json
import shutil
import socket

import huggingface_hub
import pytest

import converters
import edge
from edge import resolve as locating
from edge.resolve import open_adapter, resolve_model
from tests.support.bundles import but_for_its_source
from tests.support.checkpoints import edit_json, save_llama
from tests.support.command import edge_command
from tests.support.hub import MODEL, OLD, serving
from tests.support.lora import save_adapter

INDEX = "model.safetensors.index.json"


@pytest.fixture
def hub(editable, tmp_path, monkeypatch, home):
    monkeypatch.setattr(locating.hub, "BRIEF_S", 60)  # so that a busy machine is not taken for a slow Hub
    with serving(editable, tmp_path / "hub", monkeypatch) as hub:
        yield hub


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("retrained"), seed=1)


@pytest.fixture(scope="module")
def old(checkpoint, tmp_path_factory):
    return but_for_its_source(converters.convert(checkpoint, tmp_path_factory.mktemp("old") / "model.litertlm"))


@pytest.fixture(scope="module")
def new(retrained, tmp_path_factory):
    return but_for_its_source(converters.convert(retrained, tmp_path_factory.mktemp("new") / "model.litertlm"))


def load(model=MODEL):
    """The bundle's contents, and whether it was converted just now."""
    reports = []
    path = resolve_model(model, lambda *report: reports.append(report))
    return but_for_its_source(path), bool(reports)


def test_a_new_commit_is_converted_and_an_unchanged_one_costs_one_request(hub, retrained, old, new):
    assert load() == (old, True)
    hub.push(retrained)
    assert load() == (new, True)
    hub.requests.clear()
    assert load() == (new, False)
    assert len(hub.requests) == 1


def test_a_new_model_card_converts_nothing(hub, editable, tmp_path, old):
    load()
    hub.push(shutil.copytree(editable, tmp_path / "later"))
    (tmp_path / "later/README.md").write_text("A model card")
    assert load() == (old, False)
    hub.requests.clear()
    assert load() == (old, False)
    assert len(hub.requests) == 1


def test_a_repository_without_a_config_still_has_a_commit(hub, editable):
    (editable / "config.json").unlink()
    assert locating.hub.head_commit(MODEL, 60) == OLD


@pytest.mark.parametrize("status", [401, 404, 429, 503])
def test_the_bundle_runs_if_the_hub_refuses(hub, old, caplog, status):
    load()
    hub.fails = lambda _: status
    hub.requests.clear()
    assert load() == (old, False)
    assert len(hub.requests) == 1
    assert ("gone, private or gated" in caplog.text) == (status in (401, 404))


def test_half_a_download_is_completed_though_the_hub_is_busy_once(hub, old):
    huggingface_hub.hf_hub_download(MODEL, "config.json")
    statuses = iter([503])
    hub.fails = lambda _: next(statuses, None)
    assert load() == (old, True)


def test_offline_the_hub_is_not_asked(hub, old):
    load()
    shutil.rmtree(hub.cache)
    hub.set_offline()
    hub.requests.clear()
    assert load() == (old, False)
    assert not hub.requests


def test_a_hub_that_hangs_holds_up_neither_the_reply_nor_the_exit(hub):
    load()
    hub.hangs = True
    assert edge_command("run", MODEL, "--prompt", "Hi", "--max-tokens", 2)[1] == ""


def test_a_name_lookup_that_hangs_is_given_up(hub, old, monkeypatch):
    load()

    def getaddrinfo(*_, **__):
        hub.closing.wait()
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(locating.hub, "BRIEF_S", 0.05)
    assert load() == (old, False)


def test_a_commit_that_cannot_be_converted_is_an_error_that_keeps_the_bundle(hub, editable, tmp_path, old, caplog):
    path = resolve_model(MODEL)
    hub.push(shutil.copytree(editable, tmp_path / "later"))
    edit_json(tmp_path / "later/config.json", model_type="other")
    with pytest.raises(edge.CheckpointError, match=r"model_type.*has changed on the Hub") as refusal:
        load()
    assert str(refusal.value).endswith(str(path))
    hub.set_offline()
    assert load() == (old, False)
    assert "runs as it was converted earlier" in caplog.text


def test_a_commit_whose_download_fails_is_fetched_at_the_next_load(hub, retrained, new):
    load()
    hub.push(retrained)
    hub.fails = lambda path: 403 if path.endswith(".safetensors") else None
    with pytest.raises(edge.CheckpointError, match=r"cannot download model.safetensors.*has changed on the Hub"):
        load()
    hub.fails = lambda _: None
    assert load() == (new, True)


def test_an_earlier_commit_is_never_recorded_as_the_new_one(hub, retrained, new):
    load()
    hub.push(retrained)
    hub.fails = lambda path: 503 if "/revision/" in path else None  # the Hub's client then falls back on its cache
    load()
    hub.fails = lambda _: None
    assert load() == (new, True)


def test_offline_a_later_commit_in_the_hubs_cache_is_converted(hub, retrained, new):
    load()
    hub.push(retrained)
    huggingface_hub.snapshot_download(MODEL)
    hub.set_offline()
    assert load() == (new, True)
    assert load() == (new, False)


def test_offline_an_earlier_commit_in_the_hubs_cache_is_not(hub, retrained, new, tmp_path):
    load()
    shutil.copytree(hub.cache, tmp_path / "backup", symlinks=True)
    hub.push(retrained)
    load()
    shutil.rmtree(hub.cache)
    (tmp_path / "backup").rename(hub.cache)
    hub.set_offline()
    assert load() == (new, False)


@pytest.mark.parametrize("offline", [False, True])
def test_another_version_of_edge_lm_converts_again(hub, old, offline):
    note = resolve_model(MODEL).with_suffix(".litertlm.json")
    edit_json(note, origin=json.loads(note.read_text())["origin"] | {"edge-lm": "0.0.1"})
    hub.set_offline(offline)
    assert load() == (old, True)
    assert load() == (old, False)


def test_if_a_later_converter_lacks_the_checkpoint_the_error_gives_the_earlier_bundle(hub, monkeypatch):
    path = resolve_model(MODEL)
    shutil.rmtree(hub.cache)
    hub.set_offline()
    monkeypatch.setattr(locating, "converter_digest", lambda: "later")
    with pytest.raises(edge.CheckpointError, match="edge-lm has changed") as refusal:
        load()
    assert str(refusal.value).endswith(str(path))


def test_a_gguf_model_is_converted_again_only_when_its_files_change(hub, save_gguf, tmp_path):
    hub.commits[OLD] = save_gguf("first/m-F32.gguf").parent
    assert load(f"{MODEL}:F32")[1]
    hub.push(shutil.copytree(tmp_path / "first", tmp_path / "later"))
    (tmp_path / "later/README.md").write_text("A model card")
    assert not load(f"{MODEL}:F32")[1]
    hub.commits["c" * 40] = save_gguf("last/m-F32.gguf", metadata={"general.architecture": "other"}).parent
    hub.main = lambda: "c" * 40
    with pytest.raises(edge.CheckpointError, match=r"architecture.*to run the earlier model"):
        load(f"{MODEL}:F32")


def test_a_saved_chat_goes_on_with_the_new_commit(hub, retrained, tmp_path):
    with edge.Engine(MODEL) as engine:
        chat = engine.conversation()
        chat.send("Who is there?", max_tokens=4)
        chat.save(tmp_path / "chat")
    hub.push(retrained)
    replies = []
    for model in (MODEL, retrained):
        with edge.Engine(model) as engine:
            chat = engine.restore(tmp_path / "chat", any_model=model != MODEL)
            replies.append(chat.send("And then?", max_tokens=8, temperature=0).token_ids)
    assert replies[0] == replies[1]


def test_an_adapter_follows_its_repository_and_does_not_wait_for_it(hub, checkpoint, tmp_path, monkeypatch):
    for rank in (2, 3):
        save_adapter(checkpoint, tmp_path / str(rank), r=rank)
    hub.commits[OLD] = tmp_path / "2"
    assert open_adapter(MODEL).rank == 2
    hub.push(tmp_path / "3")
    assert open_adapter(MODEL).rank == 3
    hub.hangs = True
    monkeypatch.setattr(locating.hub, "BRIEF_S", 0.05)
    assert open_adapter(MODEL).rank == 3


@pytest.mark.parametrize("named_by", ["index", "config"])
def test_a_folder_is_converted_again_when_weights_in_a_subfolder_change(editable, retrained, home, old, new, named_by):
    (editable / "parts").mkdir()
    weights = (editable / "model.safetensors").rename(editable / "parts/all.safetensors")
    if named_by == "index":
        (editable / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": "parts/all.safetensors"}}))
    else:
        edit_json(editable / "config.json", transformers_weights="parts/all.safetensors")
    assert load(editable) == (old, True)
    shutil.copytree(retrained, editable / "checkpoint-500")
    assert load(editable) == (old, False)
    shutil.copy(retrained / "model.safetensors", weights)
    assert load(editable) == (new, True)


def test_a_folder_is_looked_at_again_when_it_gains_a_broken_link_or_code(editable, home):
    load(editable)
    (editable / "special_tokens_map.json").symlink_to("nowhere")
    with pytest.raises(edge.CheckpointError, match="is a link to nowhere"):
        load(editable)
    (editable / "special_tokens_map.json").unlink()
    (editable / "custom_generate").mkdir()
    (editable / "custom_generate/generate.py").touch()
    with pytest.raises(edge.CheckpointError, match="custom_generate"):
        load(editable)
