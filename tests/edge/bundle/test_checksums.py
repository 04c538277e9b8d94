"""Damage that leaves a bundle's size and structure as they were."""

import os
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from litert_lm_builder import litertlm_builder

import converters
import edge
from edge import disk_cache
from edge.bundle import checksums, container, header
from edge.bundle.container import Bundle, Kind
from tests.support.command import edge_command, edge_json
from tests.support.multimodal import OMNI
from tests.support.paths import FIXTURES


def zero(path, start, count):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(count))


def zero_weights(path):
    zero(path, Bundle(path).require(Kind.GRAPH).end - 20_000, 10_000)


def reply_of(model, **options):
    with edge.Engine(model, threads=1, **options) as engine:
        return engine.session().generate([5, 6, 7], max_tokens=5, ignore_eos=True).token_ids


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copyfile(bundle, tmp_path / "copy.litertlm")


@pytest.fixture
def reads(monkeypatch):
    """The bundles that are read whole from here on."""
    paths = []
    verify = Bundle.verify
    monkeypatch.setattr(Bundle, "verify", lambda self: paths.append(self.path) or verify(self))
    return paths


def test_the_header_holds_the_crc_32_of_each_section(bundle):
    data = bundle.read_bytes()
    words = [f"{zlib.crc32(data[section.begin : section.end]):08x}" for section in Bundle(bundle).sections]
    assert " ".join(words).encode() in data[:16384]


def test_a_touched_bundle_stays_sound_for_threads_that_read_it_at_once(tmp_path):
    path = tmp_path / "touched.litertlm"
    container.write_bundle(path, [container.Part(Kind.DATA, os.urandom(8 << 20))])
    opened = Bundle(path)
    with ThreadPoolExecutor(4) as threads:
        for time in range(3):
            os.utime(path, (time, time))
            assert {len(view) for view in threads.map(opened.view, opened.sections * 4)} == {8 << 20}


@pytest.mark.parametrize("backend", ["cpu", "tflite", "gpu"])
def test_zeroed_weights_are_found_though_the_bundle_passed_before(copy, backend):
    reply_of(copy)
    zero_weights(copy)
    with pytest.raises(edge.BundleError, match=r"damaged tf_lite_prefill_decode graph section.*checksum"):
        edge.Engine(copy, backend=backend)


def test_a_changed_bit_in_any_section_is_found_at_the_load(tmp_path):
    path = converters.convert(OMNI, tmp_path / "omni.litertlm")
    whole = path.read_bytes()
    for section in Bundle(path).sections:
        data = bytearray(whole)
        data[section.end - 1] ^= 1
        path.write_bytes(data)
        with pytest.raises(edge.BundleError, match=f"damaged {section.label}"):
            edge.Engine(path)


def test_a_draft_model_is_verified_too(bundle, copy):
    zero_weights(copy)
    with pytest.raises(edge.BundleError, match=r"copy\.litertlm.*checksum"):
        edge.Engine(bundle, draft_model=copy)


@pytest.mark.parametrize("count", [1, 64])
def test_no_damage_to_the_header_changes_the_sections_unnoticed(bundle, copy, count):
    header = bundle.read_bytes()[:16384]
    sections = Bundle(bundle).sections
    for start in range(int.from_bytes(header[24:32], "little")):
        zero(copy, start, count)
        try:
            found = Bundle(copy).sections
        except edge.BundleError:
            pass
        else:
            assert found == sections, start
        with copy.open("r+b") as file:
            file.write(header)


def test_a_warm_start_reads_no_checksum(editable, home, reads):
    reply_of(editable)
    assert len(reads) == 1
    reply_of(editable)
    assert len(reads) == 1


def test_damage_is_found_where_the_cache_cannot_be_written(copy, home, reads):
    home.write_text("a file, where the folder should be")
    assert reply_of(copy) == reply_of(copy)
    assert reads == [copy]
    zero_weights(copy)
    with pytest.raises(edge.BundleError, match="checksum"):
        edge.Engine(copy)


@pytest.mark.parametrize("spoil", [lambda path: zero(path, 0, 4096), zero_weights], ids=["header", "weights"])
def test_a_damaged_model_in_the_cache_is_made_again(checkpoint, home, spoil):
    expected = reply_of(checkpoint)
    (entry,) = disk_cache.entries([disk_cache.MODEL])
    whole = entry.path.read_bytes()
    spoil(entry.path)
    assert reply_of(checkpoint) == expected
    assert entry.path.read_bytes() == whole


def test_googles_builder_may_carry_the_item_over_to_other_sections(tmp_path):
    (tmp_path / "graph.tflite").write_bytes(b"another graph")
    builder = litertlm_builder.LitertLmFileBuilder()
    builder.add_system_metadata(litertlm_builder.Metadata(checksums.KEY, "0 0", litertlm_builder.DType.STRING))
    builder.add_tflite_model(str(tmp_path / "graph.tflite"), litertlm_builder.TfLiteModelType.PREFILL_DECODE)
    with (tmp_path / "repacked.litertlm").open("wb") as file:
        builder.build(file)
    assert not Bundle(tmp_path / "repacked.litertlm").has_checksums


def test_inspect_verifies_if_it_is_asked_to(copy):
    assert edge_json("inspect", copy, "--verify")["checksums"] == "verified"
    zero_weights(copy)
    assert edge_json("inspect", copy)["checksums"] == "present"
    output, errors = edge_command("inspect", copy, "--verify", "--json", status=2)
    assert output == ""
    (line,) = errors.splitlines()
    assert "damaged tf_lite_prefill_decode graph section" in line
    output, errors = edge_command("inspect", FIXTURES / "format-1/whisper.litertlm", "--verify")
    assert "Sections" in output
    assert "has no checksums" in errors


def test_a_header_whose_items_are_all_empty_is_damaged_and_not_one_without_checksums(tmp_path, monkeypatch):
    monkeypatch.setattr(header, "_pairs", lambda items: [header.schema.KeyValuePairT() for _ in items])
    container.write_bundle(tmp_path / "a.litertlm", [container.Part(container.Kind.GRAPH, b"weights", {"name": "a"})])
    with pytest.raises(edge.BundleError, match="header"):
        Bundle(tmp_path / "a.litertlm")
