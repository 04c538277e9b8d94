"""A table with more entries, and a section with more bytes, than 32-bit integers can count."""

import json
import shutil
import struct

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.checkpoints import assert_close, edit_json, random_ids
from tests.support.multimodal import save_gemma4

pytestmark = pytest.mark.models  # it downloads nothing, but writes 2.2 GB

ROWS = 262_144
OWN = 512


def save_padded(small, folder):
    """The same model with its tokens moved to the end of a large vocabulary. The file has holes for the others."""
    shutil.copytree(small, folder)
    weights = load_file(small / "model.safetensors")
    header = {}
    end = 0
    for name, value in weights.items():
        shape = (ROWS, value.shape[1]) if "embed_tokens" in name else value.shape
        start = end
        end += 4 * int(np.prod(shape))
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, value in weights.items():
            file.seek(8 + len(text) + header[name]["data_offsets"][1] - value.nbytes)
            file.write(value.tobytes())
    settings = json.loads((small / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=settings | {"vocab_size": ROWS, "vocab_size_per_layer_input": ROWS})
    return folder


def test_the_last_rows_of_a_per_layer_table_past_2_gib_are_the_right_ones(tmp_path, load):
    small = save_gemma4(tmp_path / "small", text={"hidden_size_per_layer_input": 1408}, vision=None, audio=None)
    large = load(save_padded(small, tmp_path / "large"), quantize="int8")
    ids = random_ids(20)
    assert large.path.stat().st_size > 1 << 31
    logits = large.session().logits([ROWS - OWN + token for token in ids])
    assert_close(logits[:, -OWN:], load(small, quantize="int8").session().logits(ids))
