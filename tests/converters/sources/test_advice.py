"""A source that is not quite a checkpoint is answered with what to type."""

import re
import shutil

import pytest

import converters
import edge
from tests.support.checkpoints import edit_json
from tests.support.hub import MODEL, serving
from tests.support.lora import save_adapter

PAGE = "https://huggingface.co/owner/model"


@pytest.fixture(scope="module")
def adapter(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    save_adapter(checkpoint, folder)
    return folder


@pytest.fixture
def refusal(tmp_path):
    def refusal(source, **options):
        with pytest.raises(edge.CheckpointError) as caught:
            converters.convert(source, tmp_path / "out.litertlm", **options)
        return str(caught.value)

    return refusal


def save_run(folder, saved):
    for step in (500, 1000):
        shutil.copytree(saved, folder / f"checkpoint-{step}")
    return folder


@pytest.mark.parametrize("run", ["", "v0-20260101-120000"], ids=["Trainer", "ms-swift"])
def test_a_runs_folder_leads_to_its_last_checkpoint(checkpoint, tmp_path, refusal, home, run):
    last = save_run(tmp_path / "output" / run, checkpoint) / "checkpoint-1000"
    assert f"give {last}, the last of 2" in refusal(tmp_path / "output")
    with pytest.raises(edge.CheckpointError, match=re.escape(f"give {last}")):
        edge.Engine(tmp_path / "output")


def test_a_run_of_adapters_leads_to_its_last_one(checkpoint, adapter, tmp_path, refusal):
    run = save_run(tmp_path / "output", adapter)
    assert f"give {run}/checkpoint-1000" in refusal(checkpoint, lora=run)
    assert f"--lora, give {run}/checkpoint-1000" in refusal(run)


def test_a_run_on_the_hub_leads_to_a_download(checkpoint, tmp_path, refusal, monkeypatch):
    with serving(save_run(tmp_path / "output", checkpoint), tmp_path / "hub", monkeypatch):
        assert "`hf download owner/model --include 'checkpoint-1000/*' --local-dir .`" in refusal(MODEL)


@pytest.mark.parametrize(
    ("address", "cure"),
    [
        (PAGE, "give the Hub id, owner/model"),
        ("hf.co/owner/model/?library=transformers", "give the Hub id, owner/model"),
        (f"{PAGE}/blob/main/config.json", "give the Hub id, owner/model"),
        (f"{PAGE}/tree/v2", "`hf download owner/model --revision v2` and give the path that it prints"),
        (f"{PAGE}/tree/main/last", "--include 'last/*' --local-dir .` and give ./last"),
        ("hf.co/owner/model:Q4_K_M", "give owner/model:Q4_K_M"),
        (f"{PAGE}/blob/v2/a-Q4_0.gguf", "give owner/model:a-Q4_0.gguf --revision v2"),
        (f"{PAGE}/resolve/main/a.litertlm", "`hf download owner/model a.litertlm` and give the path that it prints"),
    ],
)
def test_an_address_leads_to_what_it_shows(checkpoint, refusal, address, cure):
    assert refusal(address).endswith(cure)
    assert refusal(checkpoint, lora=address).endswith(cure)
    with pytest.raises(edge.CheckpointError, match=re.escape(cure)):
        edge.Engine(address)


@pytest.mark.parametrize("ending", ["-bnb-4bit", "-unsloth-bnb-4bit", "-mlx-8bit"])
def test_the_advice_for_an_adapter_of_a_quantised_base_works(
    checkpoint, editable, adapter, tmp_path, refusal, monkeypatch, ending
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(adapter, "tuned")
    edit_json(tmp_path / "tuned/adapter_config.json", base_model_name_or_path=MODEL + ending)
    edit_json(editable / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    command = "edge convert owner/model --lora tuned -o model.litertlm"
    assert f"`{command}`" in refusal("tuned")
    with serving(editable, tmp_path / "hub", monkeypatch) as hub:
        assert f"`{command}`" in refusal(MODEL + ending, lora="tuned")
        hub.push(checkpoint)
        assert converters.convert(MODEL, "model.litertlm", lora="tuned").exists()


def test_an_adapter_of_a_base_that_can_be_read_is_merged_into_that(adapter, tmp_path, refusal):
    tuned = shutil.copytree(adapter, tmp_path / "tuned")
    edit_json(tuned / "adapter_config.json", base_model_name_or_path=f"{MODEL}-GPTQ-Int4")
    assert f"edge convert {MODEL}-GPTQ-Int4 --lora" in refusal(tuned)


def test_a_base_on_another_machine_is_not_offered(adapter, tmp_path, refusal):
    tuned = shutil.copytree(adapter, tmp_path / "tuned")
    edit_json(tuned / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    assert "edge convert BASE --lora" in refusal(tuned)
