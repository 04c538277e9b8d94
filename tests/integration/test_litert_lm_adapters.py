"""Adapters in stock LiteRT-LM, for each family and form of bundle, and as an app meets them."""

import litert_lm
import pytest

import converters
import edge
from tests.support.assistants import save_assistant
from tests.support.command import edge_command, edge_json
from tests.support.families import save_published
from tests.support.litert_lm import bare_engine, chat_in_litert_lm, in_litert_lm
from tests.support.lora import QUESTIONS, save_strong_adapter, two_turns
from tests.support.paths import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

GEMMA_4 = FIXTURES / "gemma4-ple/checkpoint"  # some of its layers read another's keys and values
# A worker that fills each block of memory that it allocates: with numbers near 0.2, or with those near the largest.
DIRTY_MEMORY = ("193", "128")


def convert(source, path, **options):
    return converters.convert(source, path.with_suffix(".litertlm"), quantize="none", **options)


def replies(bundle, **adapter):
    with in_litert_lm(bundle) as engine:
        return two_turns(engine, **adapter)


@pytest.mark.parametrize("family", ["Qwen2.5", "Qwen3", "Phi-4-mini", "Granite 4", "Gemma 3", "Gemma 4"])
def test_each_family_replies_as_with_merged_weights(tmp_path, family):
    source = GEMMA_4 if family == "Gemma 4" else save_published(tmp_path / "source", family)
    alpha = 256 if family == "Granite 4" else 32  # Granite scales down what each layer adds
    adapter = save_strong_adapter(source, tmp_path / "adapter", lora_alpha=alpha)
    base = convert(source, tmp_path / "base", lora_rank=4)
    expected = replies(convert(source, tmp_path / "merged", lora=adapter))
    assert replies(base, lora=adapter) == expected
    assert replies(base) != expected


@pytest.mark.parametrize(
    "options",
    [{"dynamic": True}, {"external_weights": True}, {"kv_cache_type": "int8"}, {"context": 100, "lora_rank": 64}],
    ids=str,
)
def test_each_form_of_bundle_replies_as_with_merged_weights(checkpoint, tmp_path, options):
    adapter = save_strong_adapter(checkpoint, tmp_path / "adapter", r=20 if "lora_rank" in options else 4)
    base = convert(checkpoint, tmp_path / "base", **{"lora_rank": 4} | options)
    merged = convert(checkpoint, tmp_path / "merged", lora=adapter, **options | {"lora_rank": None})
    with in_litert_lm(base, context=90) as engine, in_litert_lm(merged, context=90) as reference:
        assert two_turns(engine, lora=adapter) == two_turns(reference) != two_turns(engine)
    assert (
        edge_json("inspect", base, "--verify")["gpu_rejected_ops"] == edge_json("inspect", merged)["gpu_rejected_ops"]
    )


@pytest.mark.parametrize("form", ["plain", "dynamic", "external_weights", "drafter"])
def test_an_app_that_names_no_adapter_gets_the_base_model_whatever_its_memory_held(tmp_path, monkeypatch, form):
    options = {} if form == "plain" else {form: save_assistant(tmp_path / "assistant") if form == "drafter" else True}
    expected = chat_in_litert_lm(convert(GEMMA_4, tmp_path / "plain", **options), QUESTIONS, max_tokens=8)
    base = convert(GEMMA_4, tmp_path / "base", lora_rank=4, **options)
    monkeypatch.setattr("edge.bundle.adapter_inputs.read_rank", lambda _: None)  # so our runtime names no file either
    for pattern in DIRTY_MEMORY:
        monkeypatch.setenv("MALLOC_PERTURB_", pattern)
        assert chat_in_litert_lm(base, QUESTIONS, max_tokens=8) == expected


def test_an_assistant_drafts_only_for_the_base_model(tmp_path):
    adapter = save_strong_adapter(GEMMA_4, tmp_path / "adapter")
    base = convert(GEMMA_4, tmp_path / "base", lora_rank=4, drafter=save_assistant(tmp_path / "assistant"))
    merged = convert(GEMMA_4, tmp_path / "merged", lora=adapter)
    with in_litert_lm(base, max_tokens=12) as engine:
        plain = engine.conversation().send(QUESTIONS[0], speculate="off").text
        adapted = engine.conversation(lora=adapter).send(QUESTIONS[0]).text
        assert [adapted] == chat_in_litert_lm(merged, QUESTIONS[:1], max_tokens=12)
        assert engine.conversation().send(QUESTIONS[0], speculate="mtp").text.startswith(plain)
        with pytest.raises(edge.UsageError, match="speculate='mtp' with an adapter"):
            engine.conversation(lora=adapter).send(QUESTIONS[0], speculate="mtp")
    assert "Switch enable_speculative_decoding off" in edge_command("inspect", base)[0]


def test_an_app_loads_the_commands_files_and_must_name_one_in_every_chat(checkpoint, bundle, tmp_path):
    adapter = save_strong_adapter(checkpoint, tmp_path / "adapter")
    base = convert(checkpoint, tmp_path / "base", lora_rank=4)
    output, _ = edge_command("adapter", base, adapter, "-o", tmp_path / "a.tflite")
    edge_command("adapter", base, "--base", "-o", tmp_path / "base.tflite")
    assert "every chat must name a file" in output

    def reply(engine, file=None):
        config = file and litert_lm.LoraConfig(lora_path=str(tmp_path / file))
        with engine.create_conversation(lora_config=config) as chat:
            return str(chat.send_message(QUESTIONS[0], max_output_tokens=8))

    with bare_engine(bundle) as plain, bare_engine(convert(checkpoint, tmp_path / "merged", lora=adapter)) as merged:
        untuned = reply(plain)
        tuned = reply(merged)
    with bare_engine(base) as engine:
        found = [reply(engine, file) for file in (None, "a.tflite", None, "base.tflite")]
    assert found == [untuned, tuned, tuned, untuned]
    assert tuned != untuned


def test_the_command_runs_a_checkpoint_with_a_folder_or_a_file(checkpoint, home, tmp_path):
    adapter = save_strong_adapter(checkpoint, tmp_path / "adapter")
    base = converters.convert(checkpoint, tmp_path / "base.litertlm", lora_rank=4)
    file = converters.convert_adapter(base, adapter, tmp_path / "a.tflite")

    def text(model, *flags):
        return edge_json("run", model, "--runtime", "litert-lm", "--prompt", "Who?", "--max-tokens", 8, *flags)["text"]

    assert text(checkpoint, "--lora", adapter) == text(checkpoint, "--lora", file) == text(base, "--lora", file)
    assert text(base, "--lora", file) != text(base)


def test_the_command_needs_an_adapter_or_base(bundle, tmp_path):
    for words in ([], ["adapter", "--base"], ["--base", "--lora-scale", 2]):
        assert "--base" in edge_command("adapter", bundle, *words, "-o", tmp_path / "a.tflite", status=2)[1]


def test_inspect_says_that_an_earlier_bundle_ignores_an_adapter():
    assert "ignores an adapter" in edge_command("inspect", FIXTURES / "format-1/int4-adaptable.litertlm")[0]
