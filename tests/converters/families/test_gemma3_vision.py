"""The forms in which Gemma 3's checkpoints with a vision tower are published. test_splice.py has its prompts."""

import json

import pytest
from safetensors.numpy import load_file, save_file

import edge
from tests.support.checkpoints import edit_json
from tests.support.multimodal import assert_answers_as_transformers, picture, save_gemma3

LAYOUTS = {
    "as released": ("language_model.model.", "vision_tower.vision_model.", "multi_modal_projector."),
    "transformers 4.52": ("model.language_model.", "model.vision_tower.vision_model.", "model.multi_modal_projector."),
    "transformers 5": ("model.language_model.", "model.vision_tower.", "model.multi_modal_projector."),
}


@pytest.fixture
def source(tmp_path):
    return save_gemma3(tmp_path / "source")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_naming_of_the_weights_is_read(source, load, layout):
    def renamed(name):
        module, _, rest = name.removeprefix("model.").partition(".")
        prefix = LAYOUTS[layout][["language_model", "vision_tower", "multi_modal_projector"].index(module)]
        return prefix + rest.removeprefix("model.").removeprefix("vision_model.")

    weights = source / "model.safetensors"
    save_file({renamed(name): value for name, value in load_file(weights).items()}, weights, {"format": "pt"})
    assert_answers_as_transformers(load(source).conversation(), source, [picture(), "Who is there?"])


def test_the_older_files_of_a_processor_are_read(source, load):
    processor = json.loads((source / "processor_config.json").read_text())
    (source / "preprocessor_config.json").write_text(json.dumps(processor.pop("image_processor")))
    (source / "processor_config.json").write_text(json.dumps(processor))
    template = source / "chat_template.jinja"
    (source / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    assert_answers_as_transformers(load(source).conversation(), source, [picture(), "Who is there?"])


def test_pan_and_scan_is_refused(source, load):
    settings = json.loads((source / "processor_config.json").read_text())["image_processor"]
    edit_json(source / "processor_config.json", image_processor=settings | {"do_pan_and_scan": True})
    with pytest.raises(edge.CheckpointError, match="do_pan_and_scan"):
        load(source)
