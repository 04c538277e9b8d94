"""How GGUF files are named."""

from edge.storage import gguf_names


def test_a_tag_may_be_longer_than_any_file_name(tmp_path, monkeypatch):
    (tmp_path / "owner").mkdir()
    monkeypatch.chdir(tmp_path)
    assert gguf_names.on_hub("owner/name:" + "a" * 300) == ("owner/name", "a" * 300)
