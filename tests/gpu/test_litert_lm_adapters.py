"""Adapters on LiteRT-LM's GPU backend. Each reply is one token, as longer ones meet its data race."""

import pytest

from tests.support.families import save_published
from tests.support.litert_lm import in_litert_lm, on_litert_lms_gpu
from tests.support.lora import save_strong_adapter
from tests.support.paths import FIXTURES

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::UserWarning:peft")]


def first_tokens(engine, **adapter):
    questions = ("Who is there?" * count for count in range(1, 9))
    return [engine.conversation(**adapter).send(question, max_tokens=1).text for question in questions]


@pytest.mark.parametrize("family", ["Granite 4", "Gemma 4"])
def test_replies_are_those_of_the_base_and_of_merged_weights_on_the_cpu(tmp_path, convert, monkeypatch, family):
    source = FIXTURES / "gemma4-ple/checkpoint" if family == "Gemma 4" else save_published(tmp_path / "source", family)
    alpha = 256 if family == "Granite 4" else 32  # Granite scales down what each layer adds
    adapter = save_strong_adapter(source, tmp_path / "adapter", lora_alpha=alpha)
    with in_litert_lm(convert(source)) as plain, in_litert_lm(convert(source, lora=adapter)) as merged:
        untuned = first_tokens(plain)
        tuned = first_tokens(merged)
    assert tuned != untuned
    base = convert(source, lora_rank=4)
    with on_litert_lms_gpu(base) as engine:
        assert first_tokens(engine, lora=adapter) == tuned
        assert first_tokens(engine) == untuned
    monkeypatch.setattr("edge.bundle.adapter_inputs.read_rank", lambda _: None)  # as an app that names no file
    with on_litert_lms_gpu(base) as engine:
        assert first_tokens(engine) == untuned
