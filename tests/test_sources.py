"""Checkpoints from the Hub, and those that cannot be had or must not be trusted."""

import errno
import hashlib
import http.server
import json
import pickle
import shutil
import threading
import types
import urllib.parse

import pytest

import converters
import edge
from edge import cache
from tests.checkpoints import edit_json, save_llama
from tests.command import edge_command

OLD, NEW = "a" * 40, "b" * 40
INDEX = "model.safetensors.index.json"


def _answer(hub, path):
    """The status, headers and body with which the real Hub answers one who has no token."""
    if hub.status:
        return hub.status, {}, b""
    if "owner/typo" in path:
        return 401, {"X-Error-Code": "RepoNotFound"}, b""
    commit = next((commit for commit in hub.commits if commit in path), None) or hub.main()
    files = {file.name: file.read_bytes() for file in hub.commits[commit].iterdir()}
    digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
    if "/tree/" in path:
        listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files]
        return 200, {}, json.dumps(listing).encode()
    if path.startswith("/api/models/"):
        info = {"id": "owner/model", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return 200, {}, json.dumps(info).encode()
    if "owner/gated" in path:
        return 401, {"X-Error-Code": "GatedRepo"}, b""
    if (name := path.rpartition("/")[2]) not in files:
        return 404, {}, b""
    hub.served.add(name)
    return 200, {"X-Repo-Commit": commit, "ETag": f'"{digests[name]}"'}, files[name]


@pytest.fixture
def hub(editable, tmp_path, monkeypatch):
    """A Hub on this machine for the commands that follow, with `editable` as its one commit."""
    hub = types.SimpleNamespace(commits={OLD: editable}, main=lambda: OLD, status=None, served=set())

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = _answer(hub, urllib.parse.unquote(self.path.partition("?")[0]))
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for name in ("HF_HOME", "HF_HUB_CACHE"):
            monkeypatch.setenv(name, str(tmp_path / "hub"))
        for name in ("HF_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        yield hub
        server.shutdown()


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
    hub.status = 403
    assert "check HF_TOKEN" in refusal()


def test_a_repository_of_another_format_is_named_as_that(hub, tmp_path, refusal):
    hub.commits[OLD] = tmp_path / "other"
    hub.commits[OLD].mkdir()
    (tmp_path / "other/model.gguf").write_text("GGUF")
    assert "has no config.json" in refusal()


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
        assert (log, (tmp_path / name).read_bytes()) == ("Converting owner/model\n", bundle.read_bytes())
    snapshot = tmp_path / "hub/models--owner--model/snapshots" / OLD
    assert converters.convert(snapshot, tmp_path / "c.litertlm", quantize="none").read_bytes() == bundle.read_bytes()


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
    assert [entry.source for entry in cache.entries() if entry.kind == cache.MODEL] == [str(folder)]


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


def test_a_checkpoints_own_code_is_never_run(editable, tmp_path, load):
    (editable / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(
        editable / "config.json", auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    )
    edit_json(editable / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Tokenizer", None]})
    assert load(editable).conversation().send("Who is there?", max_tokens=1).token_ids
    assert not (tmp_path / "ran").exists()
