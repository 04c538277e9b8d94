"""The cache knows the converter by its code."""

import shutil
from pathlib import Path

import converters
from edge.resolve.converter import converter_digest


def test_the_digest_follows_the_converters_files_and_nothing_else(tmp_path):
    root = Path(converters.__file__).parents[1]
    for package in ("converters", "edge"):
        shutil.copytree(root / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "edge/engine.py").write_text("")
    digests = [converter_digest.__wrapped__(tmp_path)]
    assert digests == [converter_digest()]
    for name in ("converters/layers/attention.py", "converters/templates/prelude.jinja", "edge/bundle/metadata.py"):
        with (tmp_path / name).open("a") as file:
            file.write("\n")
        digests.append(converter_digest.__wrapped__(tmp_path))
    assert len(set(digests)) == 4
