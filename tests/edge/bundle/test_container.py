"""Damaged bundles, and the cache."""

import os
import re
import shutil
import struct

import numpy as np
import pytest

import converters
import edge
from edge import disk_cache
from edge.backends import native
from edge.bundle.container import BUNDLE_FILE, Bundle, Kind
from edge.storage.files import replacing
from tests.support.checkpoints import assert_close, random_ids, reference_logits, save_llama
from tests.support.foreign import without_checksums

IDS = random_ids(20)


def logits_of(model):
    with edge.Engine(model) as engine:
        return engine.session().logits(IDS)


def cached(kind):
    return [entry.path for entry in disk_cache.entries() if entry.kind == kind]


@pytest.fixture
def refused(tmp_path, monkeypatch):
    """Asserts that some bytes are refused as a bundle, without a call into LiteRT."""
    monkeypatch.setattr(native, "call", lambda *_: pytest.fail("native code saw the file"))

    def refused(data, message):
        (tmp_path / "bad.litertlm").write_bytes(data)
        with pytest.raises(edge.BundleError, match=f"bad.litertlm.*{message}"):
            edge.Engine(tmp_path / "bad.litertlm")

    return refused


def test_m5_a_bundle_cut_anywhere_names_the_part(bundle, refused):
    data = bundle.read_bytes()
    for length in (0, 3, 8, 31, 32, 100):
        refused(data[:length], "header")
    for section in Bundle(bundle).sections:
        for length in (section.begin - 1, section.begin, (section.begin + section.end) // 2, section.end - 1):
            refused(data[:length], f"cut short: its {section.label} section")


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"GGUF" * 99, "not a .litertlm"), (b"version https://git-lfs.github.com/spec/v1", "git lfs pull")],
)
def test_m5_another_kind_of_file_is_refused(refused, data, message):
    refused(data, message)


def test_m5_a_damaged_part_is_named(bundle, refused):
    data = without_checksums(bundle)
    refused(data[:32] + b"\xff" * 40 + data[72:], "damaged header")
    for section in Bundle(bundle).sections:
        refused(data[: section.begin] + b"\xff" * 40 + data[section.begin + 40 :], f"damaged {section.label}")


def test_m5_weights_past_the_end_of_their_section_are_refused(bundle, refused):
    data, end = without_checksums(bundle), Bundle(bundle).require(Kind.GRAPH).end
    refused(data.replace(struct.pack("<Q", end), struct.pack("<Q", end - 999), 1)[:-999], "weights run past")


def test_a_newer_format_asks_for_an_upgrade(bundle, refused):
    refused(bundle.read_bytes().replace(b'"format_version": 4', b'"format_version": 9'), "version 9.*upgrade")


@pytest.mark.parametrize("name", ["missing.litertlm", "models/missing.litertlm", "./owner/model"])
def test_a_missing_file_is_not_taken_for_a_hub_id(name):
    with pytest.raises(edge.BundleError, match="does not exist"):
        edge.Engine(name)


@pytest.mark.parametrize("replace", [os.replace, shutil.copyfile])
def test_m6_a_bundle_replaced_at_the_same_path_gives_the_new_model(bundle, tmp_path, home, replace):
    path, other = shutil.copy(bundle, tmp_path), save_llama(tmp_path / "other", seed=1)
    logits_of(path)
    before = os.stat(path)  # noqa: PTH116
    replace(converters.convert(other, tmp_path / "new.litertlm", quantize="none"), path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_close(logits_of(path), reference_logits(other, IDS))
    assert len(cached(disk_cache.WEIGHTS)) == 1


def test_an_open_engine_keeps_its_model_when_the_path_is_converted_over(checkpoint, tmp_path):
    path = converters.convert(checkpoint, tmp_path / "m.litertlm", quantize="none", separate_embedder=True)
    with edge.Engine(path) as engine:
        converters.convert(save_llama(tmp_path / "other", seed=1), path, quantize="none", separate_embedder=True)
        logits_of(path)
        assert_close(engine.session().logits(IDS), reference_logits(checkpoint, IDS))


@pytest.mark.parametrize(
    "spoil",
    [lambda data: b"", lambda data: data[:-100], lambda data: data[:9000] + bytes(90_000) + data[99_000:]],
    ids=["emptied", "cut", "overwritten"],
)
def test_m6_a_damaged_weight_cache_is_rebuilt(bundle, home, spoil):
    expected = logits_of(bundle)
    (path,) = cached(disk_cache.WEIGHTS)
    whole = path.read_bytes()
    assert len(whole) > 400_000
    path.write_bytes(spoil(whole))
    np.testing.assert_array_equal(logits_of(bundle), expected)
    assert path.stat().st_size == len(whole)


def test_a_sound_weight_cache_is_reused(bundle, home):
    logits_of(bundle)
    (path,) = cached(disk_cache.WEIGHTS)
    written = path.stat().st_ctime_ns
    logits_of(bundle)
    assert path.stat().st_ctime_ns == written


def test_a_bundle_runs_where_the_cache_cannot_be_written(bundle, checkpoint, home, caplog):
    home.write_text("a file, where the folder should be")
    assert_close(logits_of(bundle), reference_logits(checkpoint, IDS))
    assert "EDGE_HOME" in caplog.text


def test_the_cache_may_have_any_name(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_HOME", str(tmp_path / 'my "кэш" \\ #1'))
    logits_of(bundle)
    assert cached(disk_cache.WEIGHTS)[0].stat().st_size > 400_000


def test_names_in_the_cache_suit_windows_and_differ_in_more_than_case():
    sources = ["owner/Model", "owner/model", "owner/aux.v2", '/a/<b>:"c"|?*\\ ', "/a/模型", "/a/" + "b" * 255]
    names = [disk_cache.CacheEntry.of(disk_cache.MODEL, source).path.name for source in sources]
    assert len({name.lower() for name in names}) == len(sources)
    assert all(re.fullmatch(r"\w[\w-]{,60}\.litertlm", name, re.ASCII) for name in names)


def test_a_folder_is_converted_once_and_again_when_it_changes(editable, home):
    first = logits_of(editable)
    (path,) = cached(disk_cache.MODEL)
    written = path.stat().st_ctime_ns
    logits_of(f"{editable}/")
    assert path.stat().st_ctime_ns == written
    save_llama(editable, seed=1)
    assert np.abs(logits_of(editable) - first).max() > 1
    assert cached(disk_cache.MODEL) == [path]


def test_packed_weights_do_not_outlive_their_bundle(bundle, tmp_path, home):
    logits_of(shutil.copy(bundle, tmp_path / "gone.litertlm"))
    (tmp_path / "gone.litertlm").unlink()
    logits_of(bundle)
    assert [entry.source for entry in disk_cache.entries(disk_cache.ALL_KINDS)] == [str(bundle)] * 2


def test_the_draft_of_a_private_file_is_private(tmp_path):
    (path := tmp_path / "private").touch(0o600)
    with replacing(path, BUNDLE_FILE) as draft:
        assert draft.stat().st_mode & 0o777 == 0o600


def test_a_conversion_that_is_refused_makes_no_folder(tmp_path):
    with pytest.raises(edge.CheckpointError, match="does not exist"):
        converters.convert(tmp_path / "missing", tmp_path / "new/deeper/a.litertlm")
    assert not list(tmp_path.iterdir())
