"""Each form of the decoder gives the replies of LiteRT-LM for the desktop, which `make test` holds to edge-lm's."""

import itertools
import json
import random

import pytest

import converters
from edge.bundle.container import Bundle
from tests.support.checkpoints import END, LLAMA, PROSE
from tests.support.families import save_published
from tests.support.foreign import words
from tests.support.litert_lm import bare_engine

STOPS = [END, *range(10, LLAMA["vocab_size"], 5)]  # so many that a random model ends its replies
# In words. The turns take each width of prefill, pass the end of every span, and go twice round a ring of 384 slots.
LENGTHS = [3, 60, 1, 150, 12, 85, 2, 130, 30, 5, 110, 20]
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
}


def chat_in_both(demo, folder, model, options):
    """Each turn's reply, and the tokens in use after it: in the browser, and on the desktop."""
    source = save_published(folder / "source", **model, max_position_embeddings=1024, num_hidden_layers=3)
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS}))
    path = converters.convert(source, folder / "tiny.litertlm", **{"quantize": "none"} | options)
    overlap = any(a.begin < b.begin < a.end for a, b in itertools.permutations(Bundle(path).sections, 2))
    assert overlap == ("separate_embedder" in options)
    draw = random.Random(0)
    messages = [" ".join(draw.choices(PROSE.split(), k=length)) for length in LENGTHS]
    with bare_engine(path) as engine, engine.create_conversation() as chat:
        expected = [(words(str(chat.send_message(message))), chat.token_count) for message in messages]
    assert expected[-1][1] > 2 * 384
    assert expected[-2][1] < 1024, "the last turn must find room"
    assert len({reply for reply, _ in expected}) > len(LENGTHS) / 2, "the replies must depend on the chat"
    demo.open(path)
    return [(words(demo.ask(message)), demo.used) for message in messages], expected


@pytest.mark.parametrize("form", EXACT)
def test_a_long_chat_in_float_is_that_of_the_desktop(demo, tmp_path, form):
    found, expected = chat_in_both(demo, tmp_path, *EXACT[form])
    assert found == expected


@pytest.mark.parametrize("form", ROUNDED)
def test_a_long_chat_in_integers_is_nearly_that_of_the_desktop(demo, tmp_path, form):
    """Each processor's kernels round in their own way, which can turn a close choice."""
    found, expected = chat_in_both(demo, tmp_path, *ROUNDED[form])
    same = sum(ours == theirs for (ours, _), (theirs, _) in zip(found, expected, strict=True))
    assert same >= len(LENGTHS) * 2 / 3
