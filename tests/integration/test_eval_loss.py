"""The loss is the one that transformers trains on, in both runtimes."""

import pytest
import transformers

import converters
import edge
from edge.litert_lm import scoring
from tests.support.checkpoints import (
    END,
    TEMPLATE,
    assert_close,
    byte_fallback_tokenizer,
    reference,
    save_llama,
)
from tests.support.dialects import OSLO, WEATHER
from tests.support.examples import assistant, loss_after, reference_loss, run_trial, user, write_rows
from tests.support.lora import ATTENTION, save_adapter
from tests.support.multimodal import picture, reference_inputs, reference_model, reference_processor, save_smolvlm

CHATS = [
    [user("Who is there?"), assistant("Alice, née Zoë, counts the boats in the harbour.")],
    [{"role": "system", "content": "Be brief."}, user("One?"), assistant("Two."), user("Three?"), assistant("4")],
]
each_runtime = pytest.mark.parametrize("runtime", ["edge", "litert-lm"])


def in_float(source):
    return converters.convert(source, source / "float.litertlm", quantize="none")


@each_runtime
def test_the_loss_is_the_mean_over_all_the_answers_tokens(checkpoint, bundle, tmp_path, runtime):
    result = run_trial(bundle, write_rows(tmp_path / "a.jsonl", *CHATS), runtime=runtime, max_tokens=1)
    assert_close(result.loss, reference_loss(checkpoint, CHATS))
    assert result.loss_examples == 2


@each_runtime
def test_a_row_with_no_system_message_is_scored_after_the_bundles_own(checkpoint, tmp_path, runtime):
    bundle = converters.convert(checkpoint, tmp_path / "a.litertlm", quantize="none", system="Count the boats.")
    result = run_trial(bundle, write_rows(tmp_path / "a.jsonl", *CHATS), runtime=runtime, max_tokens=1)
    default = {"role": "system", "content": "Count the boats."}
    assert_close(result.loss, reference_loss(checkpoint, [[default, *CHATS[0]], CHATS[1]]))


@each_runtime
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_bundle_that_takes_adapters_is_scored_as_the_base_model_or_with_one(checkpoint, tmp_path, runtime):
    bundle = converters.convert(checkpoint, tmp_path / "a.litertlm", quantize="none", lora_rank=4)
    result = run_trial(bundle, write_rows(tmp_path / "a.jsonl", *CHATS), runtime=runtime, max_tokens=1)
    assert result.loss_examples == 2, result.notes
    assert_close(result.loss, reference_loss(checkpoint, CHATS))

    adapted = save_adapter(checkpoint, adapter := tmp_path / "adapter", target_modules=ATTENTION, lora_alpha=32)
    merged = converters.convert(checkpoint, tmp_path / "b.litertlm", quantize="none", lora=adapter)
    report = edge.evaluate([bundle, merged], tmp_path / "a.jsonl", lora=adapter, runtime=runtime, max_tokens=4)
    assert report.differences == []
    assert abs(report.results[0].loss - result.loss) > 0.01
    for each in report.results:
        assert_close(each.loss, reference_loss(checkpoint, CHATS, adapted))
    with pytest.raises(edge.UsageError, match="converted with --lora-rank"):
        edge.evaluate(merged, tmp_path / "a.jsonl", lora=adapter)


@each_runtime
def test_with_a_start_token_and_a_tokenizer_that_adds_a_space(tmp_path, runtime):
    text = {"tokenizer": byte_fallback_tokenizer(), "template": "{{ bos_token }}" + TEMPLATE}
    source = save_llama(tmp_path / "source", text=text)
    result = run_trial(in_float(source), write_rows(tmp_path / "a.jsonl", *CHATS), runtime=runtime, max_tokens=1)
    assert_close(result.loss, reference_loss(source, CHATS))


@each_runtime
def test_a_raw_answer_follows_its_prompt_with_no_template(checkpoint, bundle, tmp_path, runtime):
    file = write_rows(tmp_path / "a.jsonl", {"prompt": "The ferry", "completion": " leaves at seven"})
    encode = transformers.AutoTokenizer.from_pretrained(checkpoint).encode
    expected = loss_after(reference(checkpoint), encode("The ferry"), [*encode(" leaves at seven"), END])
    assert_close(run_trial(bundle, file, runtime=runtime, raw=True, max_tokens=1).loss, expected)


@each_runtime
def test_calls_are_scored_as_the_template_writes_them(dialects, tmp_path, runtime):
    source, engine = dialects("qwen3")
    chat = [user("Weather?"), assistant("", tool_calls=[{"type": "function", "function": OSLO}])]
    row = {"messages": chat, "tools": [WEATHER], "chat_template_kwargs": {"enable_thinking": False}}
    result = run_trial(engine.path, write_rows(tmp_path / "a.jsonl", row), runtime=runtime, max_tokens=1)
    assert_close(result.loss, reference_loss(source, [chat], tools=[WEATHER], enable_thinking=False))


def test_a_picture_counts_in_edge_and_litert_lm_says_why_it_has_no_loss(tmp_path):
    source = save_smolvlm(tmp_path / "source")
    photo = picture()
    photo.pixels.save(tmp_path / "a.png")
    file = write_rows(tmp_path / "a.jsonl", {"prompt": "Who?", "completion": "Alice", "images": ["a.png"]})
    inputs = reference_inputs(source, [user([{"type": "image", "image": photo}, {"type": "text", "text": "Who?"}])])
    answer = reference_processor(source).tokenizer.encode(" Alice<|end|>", add_special_tokens=False)
    prompt = inputs["input_ids"][0].tolist()
    expected = loss_after(reference_model(source), prompt, answer, pixel_values=inputs["pixel_values"])
    bundle = in_float(source)
    assert_close(run_trial(bundle, file, max_tokens=1).loss, expected)
    result = run_trial(bundle, file, runtime="litert-lm", max_tokens=1)
    assert result.outcomes[0].reply is not None
    assert result.loss is None
    assert "line 1: no loss, as LiteRT-LM's Python interface scores only text" in result.notes[-1]


def test_there_is_no_loss_where_the_prompt_is_not_the_start_of_the_whole_chat(tmp_path):
    template = TEMPLATE.replace("assistant\\n' }}", "assistant\\nWell, ' }}")
    bundle = in_float(save_llama(tmp_path / "source", text={"template": template}))
    result = run_trial(bundle, write_rows(tmp_path / "a.jsonl", *CHATS), max_tokens=1)
    assert result.loss is None
    assert "lines 1, 2: no loss, as the chat template" in result.notes[-1]


def test_there_is_no_loss_from_a_litert_lm_that_keeps_the_filler(bundle, tmp_path, monkeypatch):
    real = scoring._score
    monkeypatch.setattr(scoring, "_score", lambda model, text, *rest: real(model, text + "<|end|>", *rest))
    result = run_trial(bundle, write_rows(tmp_path / "a.jsonl", CHATS[0]), runtime="litert-lm", max_tokens=1)
    assert result.loss is None
    assert "cannot correct" in result.notes[-1]
