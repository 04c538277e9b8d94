"""The file in which LiteRT-LM takes an adapter. tests/edge/litert_lm/test_adapters.py runs it there."""

import json
import shutil

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

import converters
import edge
from edge.bundle.adapter_file import AdapterFile, encode
from edge.bundle.adapter_inputs import module_shapes
from edge.bundle.container import Bundle
from tests.support.checkpoints import TEMPLATE, assert_close, byte_level_tokenizer, save_llama, save_tokenizer
from tests.support.lora import IDS, save_strong_adapter
from tests.support.paths import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def base(checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("base") / "base.litertlm"
    return converters.convert(checkpoint, path, quantize="none", lora_rank=4)


@pytest.fixture(scope="module")
def adapter(checkpoint, tmp_path_factory):
    return save_strong_adapter(checkpoint, tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def copy(adapter, tmp_path):
    """For a test to change."""
    return shutil.copytree(adapter, tmp_path / "copy")


def written(base, adapter, folder, **options):
    return converters.convert_adapter(base, adapter, folder / "out.tflite", **options).read_bytes()


def test_the_same_inputs_give_the_same_bytes_in_whole_pages_of_any_phone(base, adapter, copy, tmp_path):
    first = written(base, adapter, tmp_path)
    assert first == written(base, copy, tmp_path)
    assert first != written(base, adapter, tmp_path, lora_scale=0.5)
    assert len(first) % (64 << 10) == 0


def test_edge_lms_runtime_takes_the_file_as_it_takes_the_folder(base, adapter, tmp_path):
    file = converters.convert_adapter(base, adapter, tmp_path / "half.bin", lora_scale=0.5)
    with edge.Engine(base) as engine:
        assert_close(engine.session(lora=file).logits(IDS), engine.session(lora=adapter, lora_scale=0.5).logits(IDS))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"target_modules": "all-linear"}, "changes down_proj, gate_proj, up_proj, but"),
        ({"target_modules": ["q_proj", "lm_head"]}, "has .*lm_head"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"trainable_token_indices": [5]}, "trainable_tokens"),
        ({"rank_pattern": {"k_proj": 33}}, "rank 33, but LiteRT-LM takes up to 32"),
        ({"r": 17}, "rank 17, but this bundle takes up to 16"),
    ],
)
def test_an_adapter_that_would_apply_in_part_is_refused(checkpoint, base, tmp_path, settings, cause):
    adapter = save_strong_adapter(checkpoint, tmp_path / "odd", **settings)
    with pytest.raises(edge.EdgeError, match=f"{cause}.*merge it with `edge convert --lora"):
        written(base, adapter, tmp_path)
    assert not (tmp_path / "out.tflite").exists()


@pytest.mark.parametrize("module", ["layers.0.mlp.up_proj", "vision_tower.layers.0.self_attn.q_proj"])
def test_a_module_that_training_left_at_zero_is_no_obstacle(base, adapter, copy, tmp_path, module):
    file = copy / "adapter_model.safetensors"
    tensors = load_file(file)
    outputs, inputs = module_shapes(Bundle(base))["model.layers.0.mlp.up_proj"]
    tensors[f"base_model.model.model.{module}.lora_A.weight"] = np.ones((4, inputs), np.float32)
    tensors[f"base_model.model.model.{module}.lora_B.weight"] = np.zeros((outputs, 4), np.float32)
    save_file(tensors, file)
    assert written(base, copy, tmp_path) == written(base, adapter, tmp_path)


def test_a_copy_of_the_models_tokenizer_and_template_is_no_obstacle(checkpoint, base, adapter, copy, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(copy)
    assert written(base, copy, tmp_path) == written(base, adapter, tmp_path)


@pytest.mark.parametrize("own", ["chat template", "tokenizer", "end token"])
def test_an_adapter_that_chats_in_its_own_way_is_refused(base, copy, tmp_path, own):
    if own == "chat template":
        (copy / "chat_template.jinja").write_text("Alice" + TEMPLATE)
    elif own == "tokenizer":
        tokenizer = byte_level_tokenizer()
        tokenizer.add_tokens(["there?"])
        save_tokenizer(copy, tokenizer, TEMPLATE)
    else:
        (copy / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<bos>"}))
    with pytest.raises(edge.CheckpointError, match=f"its own {own}.*merge it"):
        written(base, copy, tmp_path)


def test_a_bundle_for_which_litert_lm_would_ignore_the_adapter_is_refused(bundle, adapter, tmp_path):
    stored = FIXTURES / "format-1"
    with pytest.raises(edge.UsageError, match=r"no inputs for an adapter.*--lora-rank"):
        written(bundle, None, tmp_path)
    with pytest.raises(edge.UsageError, match=r"an earlier edge-lm.*again with --lora-rank.*merge it"):
        written(stored / "int4-adaptable.litertlm", stored / "adapter", tmp_path)
    with pytest.raises(edge.BundleError, match="not for LiteRT-LM"):
        written(stored / "whisper.litertlm", adapter, tmp_path)


def test_a_file_from_elsewhere_or_for_another_model_is_refused(base, adapter, load, tmp_path):
    other = load(save_llama(tmp_path / "other", num_hidden_layers=1), lora_rank=4)
    file = converters.convert_adapter(base, adapter, tmp_path / "out.tflite")
    with pytest.raises(edge.CheckpointError, match="written for another model"):
        other.session(lora=file)
    for data in (b"", file.read_bytes().replace(b"edge-lm adapter", b"another program")):
        file.write_bytes(data)
        with pytest.raises(edge.CheckpointError, match="is no adapter"):
            other.session(lora=file)


def test_a_file_with_a_weight_that_is_no_number_is_refused(tmp_path):
    down, up = np.full((8, 4), np.nan, np.float32), np.ones((4, 8), np.float32)
    (file := tmp_path / "out.tflite").write_bytes(encode({"layers.0.self_attn.q_proj": (down, up)}, 4))
    with pytest.raises(edge.CheckpointError, match="is damaged"):
        AdapterFile(file)


def test_only_an_earlier_adapters_file_is_replaced(base, adapter):
    with pytest.raises(edge.UsageError, match="is the bundle itself"):
        converters.convert_adapter(base, adapter, base)
    with pytest.raises(edge.UsageError, match="exists and is not an adapter for LiteRT-LM"):
        converters.convert_adapter(base, adapter, adapter / "adapter_model.safetensors")


@pytest.mark.parametrize("scale", [float("nan"), 101, "1", True])
def test_a_scale_is_checked(base, adapter, tmp_path, scale):
    with pytest.raises(edge.UsageError, match="lora_scale must be"):
        written(base, adapter, tmp_path, lora_scale=scale)
