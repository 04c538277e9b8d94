"""A chat of twelve turns with each form of the decoder, to compare LiteRT-LM's other builds with the desktop's."""

import itertools
import json
import random
from unittest import mock

import converters
from edge.bundle.container import Bundle
from tests.support.checkpoints import END, LLAMA, PROSE
from tests.support.families import save_published
from tests.support.foreign import words
from tests.support.litert_lm import bare_engine

STOPS = [END, *range(10, LLAMA["vocab_size"], 5)]  # so many that a random model ends its replies
# In words. The turns take each width of prefill, pass the end of every span, and go twice round a ring of 384 slots.
LENGTHS = [3, 60, 1, 150, 12, 85, 2, 130, 30, 5, 110, 20]
_draw = random.Random(0)
MESSAGES = [" ".join(_draw.choices(PROSE.split(), k=length)) for length in LENGTHS]
LLAMA_3 = {"name": "Llama 3.2"}  # its table is tied
GEMMA_3 = {"name": "Gemma 3", "sliding_window": 128, "tie_word_embeddings": False}  # a tied head would only echo
EXACT = {
    "spans, and overlapping sections": (LLAMA_3, {"separate_embedder": True}),
    "rings": (GEMMA_3, {}),
    "sliding spans": (GEMMA_3, {"sliding_cache": "full"}),
    "dynamic shapes": (LLAMA_3, {"dynamic": True}),
}
ROUNDED = {
    "int8 cache": (GEMMA_3, {"kv_cache_type": "int8"}),
    "int4": (GEMMA_3, {"quantize": "int4", "calibration": False}),
    "int4-fast": ({"name": "Mistral 0.1"}, {"quantize": "int4-fast", "calibration": False}),
}


def convert_form(form, folder):
    model, options = (EXACT | ROUNDED)[form]
    source = save_published(folder / "source", **model, max_position_embeddings=1024, num_hidden_layers=3)
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS}))
    with mock.patch("converters.options.require_int4_fast"):  # calibration would give each processor other weights
        path = converters.convert(source, folder / "tiny.litertlm", **{"quantize": "none"} | options)
    overlap = any(a.begin < b.begin < a.end for a, b in itertools.permutations(Bundle(path).sections, 2))
    assert overlap == ("separate_embedder" in options)
    return path


def assert_like_the_desktop(form, path, turns):
    """`turns` has each reply to `MESSAGES`, and the tokens in use after it."""
    with bare_engine(path) as engine, engine.create_conversation() as chat:
        expected = [(words(str(chat.send_message(message))), chat.token_count) for message in MESSAGES]
    assert expected[-1][1] > 2 * 384
    assert expected[-2][1] < 1024, "the last turn must find room"
    assert len({reply for reply, _ in expected}) > len(MESSAGES) / 2, "the replies must depend on the chat"
    found = [(words(reply), used) for reply, used in turns]
    if form in EXACT:
        assert found == expected
    else:  # each processor's kernels round in their own way, which can turn a close choice
        same = sum(ours == theirs for (ours, _), (theirs, _) in zip(found, expected, strict=True))
        assert same >= len(MESSAGES) * 2 / 3
