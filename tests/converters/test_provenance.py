"""What a bundle records of where it came from, and `revision`."""

import hashlib
import importlib.metadata
import shutil

import pytest

import converters
import edge
from tests.support.checkpoints import edit_json, save_llama
from tests.support.command import edge_command, edge_json
from tests.support.hub import MODEL, NEW, OLD, serving
from tests.support.lora import save_adapter

CARD = "---\nlicense: apache-2.0\ntags: [a]\n---\n# A model\n"


@pytest.fixture
def hub(editable, tmp_path, monkeypatch):
    (editable / "README.md").write_text(CARD)
    with serving(editable, tmp_path / "hub", monkeypatch) as hub:
        yield hub


def test_a_hub_model_records_its_id_commit_licence_options_and_our_version(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    edge_command("convert", MODEL, "-o", path := tmp_path / "a.litertlm", "--context", 64, "--quantize", "none")
    source = edge_json("inspect", path)["source"]
    assert (source["id"], source["revision"], source["license"]) == (MODEL, OLD, "apache-2.0")
    assert (source["options"]["context"], source["options"]["quantize"]) == (64, "none")
    assert (source["adapter"], source["edge_lm_version"]) == (None, importlib.metadata.version("edge-lm"))
    assert f"{MODEL} at {OLD}, licence apache-2.0" in edge_command("inspect", path)[0]
    assert b"hf_secret" not in path.read_bytes()
    from_the_cache = converters.convert(hub.snapshot(), tmp_path / "b", context=64, quantize="none")
    assert from_the_cache.read_bytes() == path.read_bytes()


def test_a_revision_pins_the_source_for_the_conversion_and_for_its_check(hub, tmp_path):
    first = converters.convert(MODEL, tmp_path / "first", quantize="none")
    hub.push(save_llama(tmp_path / "later", seed=1))
    assert edge.inspect(converters.convert(MODEL, tmp_path / "latest")).source.revision == NEW
    pinned = converters.convert(MODEL, tmp_path / "pinned", quantize="none", revision=OLD)
    assert pinned.read_bytes() == first.read_bytes()
    assert edge.check(pinned, MODEL, reference="graph").failures == []
    hub.set_offline()
    assert (
        converters.convert(MODEL, tmp_path / "offline", quantize="none", revision=OLD).read_bytes()
        == first.read_bytes()
    )


@pytest.mark.parametrize("reference", ["graph", "transformers"])
def test_a_check_takes_the_commit_of_the_adapter_that_was_merged(checkpoint, tmp_path, monkeypatch, reference):
    save_adapter(checkpoint, tmp_path / "first")
    save_adapter(checkpoint, tmp_path / "later", seed=1)
    with serving(tmp_path / "first", tmp_path / "hub", monkeypatch) as hub:
        bundle = converters.convert(checkpoint, tmp_path / "a", quantize="none", lora=MODEL)
        hub.push(tmp_path / "later")
        shutil.rmtree(hub.cache)
        assert edge.check(bundle, checkpoint, lora=MODEL, reference=reference).failures == []
        assert edge.check(bundle, checkpoint, lora=tmp_path / "later", reference=reference).failures


def test_a_revision_that_cannot_be_had_is_refused(hub, editable, tmp_path):
    with pytest.raises(edge.CheckpointError, match="has no revision no-such-revision"):
        converters.convert(MODEL, tmp_path / "a", revision="no-such-revision")
    with pytest.raises(edge.UsageError, match="is no Hub id"):
        converters.convert(editable, tmp_path / "a", revision="main")
    assert not (tmp_path / "a").exists()


def test_local_files_are_known_by_their_contents_and_never_by_their_paths(checkpoint, tmp_path):
    made = []
    save_adapter(checkpoint, adapter := tmp_path / "adapter")
    for name in ("alice-private", "bob-private"):
        folder = tmp_path / name
        source = shutil.copytree(checkpoint, folder / "model")
        edit_json(source / "config.json", _name_or_path=str(source))
        (text := folder / "text.txt").write_text("The ferry leaves the island at seven. " * 200)
        options = {"lora": shutil.copytree(adapter, folder / "adapter"), "quantize": "int4", "calibration": text}
        made.append(converters.convert(source, folder / "out.litertlm", **options))
    assert made[0].read_bytes() == made[1].read_bytes()
    assert b"private" not in made[0].read_bytes()
    source = edge.inspect(made[0]).source
    assert (source.id, source.revision, source.adapter.id) == (None, None, None)
    assert source.adapter.sha256 == hashlib.sha256((adapter / "adapter_model.safetensors").read_bytes()).hexdigest()
    assert source.options["calibration"] == f"sha256:{hashlib.sha256(text.read_bytes()).hexdigest()}"


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        (CARD.replace("\n", "\r\n").encode("utf-8-sig"), "apache-2.0"),
        (CARD.encode("utf-16"), "apache-2.0"),
        (b"---\nlicense: other\nlicense_name: lfm1.0\n---\n", "lfm1.0"),
        (b"---\nlicense: [mit, cc-by-4.0]\n---\n", "mit, cc-by-4.0"),
        (b"# No front matter\nlicense: mit\n", None),
        (b"---\nlicense: [mit\n---\n", None),
        (b"---\nlicense: {a: 1}\n---\n", None),
        (b"---\nlicense: mit\n---\ncaf\xe9", None),
    ],
    ids=["from Windows", "UTF-16", "other", "several", "none", "broken", "no name", "no Unicode"],
)
def test_the_licence_is_the_model_cards_and_no_card_fails_a_conversion(editable, tmp_path, card, expected):
    (editable / "README.md").write_bytes(card)
    assert edge.inspect(converters.convert(editable, tmp_path / "a", quantize="none")).source.license == expected
