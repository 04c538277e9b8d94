"""Checks a clean install, whose tokenizers is newer or older than transformers lets the other tests have."""

import importlib.util

import edge

assert not importlib.util.find_spec("torch")
assert "site-packages" in edge.__file__

with edge.Engine("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    text = "Ærø 👩‍🚀 世界<|im_end|>"
    assert engine.detokenize(engine.tokenize(text)) == text

    (end,) = engine.tokenize("<|im_end|>")
    quoting = engine.conversation(system="Be brief.").send(text, max_tokens=4).prompt_ids
    assert quoting.count(end) == 2
    assert text in engine.detokenize(quoting)

    reply = engine.session().generate("😀😀😀😀😀", max_tokens=9)
    assert reply.prompt_ids == engine.tokenize("😀😀😀😀😀")
    assert reply.text == engine.detokenize(reply.token_ids)
