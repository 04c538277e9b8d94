"""Read-only folders and caches. A command works or gives one clear error, and spoils no later run."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import pytest

import converters
from edge import disk_cache
from edge.cli.main import _edge
from tests.support.command import EDGE
from tests.support.lora import save_adapter
from tests.support.processes import ASKING

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

# Root heeds permissions once it has no capabilities.
AS_A_USER = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []


def as_a_user(*command):
    return subprocess.run([*AS_A_USER, *map(str, command)], capture_output=True, text=True, timeout=300)


def reply(*words, warned=False):
    done = as_a_user(*EDGE, "run", *words, *ASKING, "--json")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("EDGE_HOME") == warned, done.stderr
    return json.loads(done.stdout)["token_ids"]


def refusal(*words):
    done = as_a_user(*EDGE, *words)
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    (line,) = done.stderr.splitlines()
    assert "Permission denied" in line
    return line


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


@contextlib.contextmanager
def read_only(folder, *, files=True):
    """Leave out `files` where they must keep their times of change, as on a read-only mount."""
    before = contents(folder)
    modes = {path: path.stat().st_mode for path in [folder, *(before if files else ())]}
    try:
        for path, mode in modes.items():
            path.chmod(mode & ~0o222)
        assert "PermissionError" in as_a_user(sys.executable, "-Sc", f"open({str(folder / 'new')!r}, 'w')").stderr
        yield
        assert contents(folder) == before
    finally:
        for path, mode in modes.items():
            path.chmod(mode)


@pytest.fixture
def usual(capsys):
    """The reply where all can be written."""

    def usual(*words):
        _edge.main(["run", *map(str, [*words, *ASKING]), "--json"], standalone_mode=False)
        return json.loads(capsys.readouterr().out)["token_ids"]

    return usual


def test_a_read_only_folder_converts_and_runs_but_takes_no_bundle(editable, bundle, home, tmp_path, usual):
    shutil.copy(bundle, own := editable / "own.litertlm")
    with read_only(editable):
        assert reply(own) == usual(bundle)
        assert refusal("convert", editable, "-o", own).startswith(f"edge: cannot write {own}")
        done = as_a_user(*EDGE, "convert", editable, "-o", tmp_path / "new.litertlm", "--quantize", "none")
        assert done.returncode == 0, done.stderr
        assert (tmp_path / "new.litertlm").read_bytes() == bundle.read_bytes()
        assert reply(editable) == usual(converters.convert(editable, tmp_path / "int8.litertlm"))


def test_a_read_only_cache_that_is_empty_runs_bundles_and_converts_to_elsewhere(checkpoint, home, tmp_path, usual):
    home.mkdir()
    with read_only(home):
        assert "set EDGE_HOME" in refusal("run", checkpoint, *ASKING)
        done = as_a_user(*EDGE, "convert", checkpoint, "-o", tmp_path / "new.litertlm")
        assert done.returncode == 0, done.stderr
        found = reply(tmp_path / "new.litertlm", warned=True)
    assert usual(checkpoint) == found


def test_a_read_only_cache_is_refused_before_any_download(home, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    home.mkdir()
    with read_only(home):
        assert "set EDGE_HOME" in refusal("run", "owner/model", *ASKING)


def test_a_read_only_cache_serves_and_keeps_what_it_holds(editable, home, usual):
    expected = usual(editable)
    (packed,) = (entry for entry in disk_cache.entries() if entry.kind == disk_cache.WEIGHTS)
    packed.path.chmod(0o444)
    packed.record(json.loads(packed.path.with_suffix(".xnnpack.json").read_text())["origin"])
    with read_only(home, files=False):
        assert reply(editable) == expected
        assert len(json.loads(as_a_user(*EDGE, "cache", "list", "--json").stdout)["entries"]) == 2
        assert refusal("cache", "remove", "--all").startswith("edge: cannot remove")
    with read_only(home):
        assert reply(editable, warned=True) == expected
        (editable / "config.json").touch()
        assert "set EDGE_HOME" in refusal("run", editable, *ASKING)
    assert usual(editable) == expected


def test_a_read_only_adapter_is_merged_and_applied(checkpoint, home, tmp_path, usual):
    save_adapter(checkpoint, adapter := tmp_path / "adapter")
    merged = converters.convert(checkpoint, tmp_path / "merged.litertlm", lora=adapter)
    expected = usual(checkpoint, "--lora", adapter)
    with read_only(adapter), read_only(home, files=False):
        assert reply(checkpoint, "--lora", adapter) == expected
        done = as_a_user(*EDGE, "convert", checkpoint, "--lora", adapter, "-o", tmp_path / "new.litertlm")
        assert done.returncode == 0, done.stderr
    assert (tmp_path / "new.litertlm").read_bytes() == merged.read_bytes()


@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_what_may_not_be_read_is_not_called_damaged(editable, home, name):
    (editable / name).chmod(0)
    try:
        assert refusal("run", editable, *ASKING).startswith(f"edge: cannot read {editable / name}")
    finally:
        (editable / name).chmod(0o700)
