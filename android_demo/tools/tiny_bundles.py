"""Writes the tests' bundles that have no stored checkpoint: `tiny_bundles.py FOLDER`."""

import sys
import tempfile
from pathlib import Path

import converters
from tests.support.assistants import save_assistant
from tests.support.dialects import save_dialect
from tests.support.multimodal import OMNI

with tempfile.TemporaryDirectory() as assistant, tempfile.TemporaryDirectory() as thinker:
    drafter = save_assistant(Path(assistant))
    converters.convert(OMNI, Path(sys.argv[1], "drafting.litertlm"), quantize="none", context=256, drafter=drafter)
    converters.convert(save_dialect(Path(thinker), "qwen3"), Path(sys.argv[1], "thinking.litertlm"), context=256)
