"""Tiny GGUF files, laid out from a checkpoint as llama.cpp's converter does it.

The tensors' names come from the gguf package's own table, and their blocks from its quantisers.
"""

import json
import re
from collections import defaultdict
from statistics import NormalDist

import gguf
import numpy as np
import safetensors.numpy
import transformers

from tests.support.checkpoints import BOS, END, TEMPLATE, byte_level_tokenizer
from tests.support.paths import FIXTURES

RECORDED = json.loads((FIXTURES / "gguf-tokenizers.json").read_text(encoding="utf-8"))
_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3", "gemma4_text": "gemma4"}
_ARCHITECTURES |= {"granitemoeshared": "granitemoe", "granitemoehybrid": "granitehybrid", "lfm2_moe": "lfm2moe"}
_ARCHITECTURES |= {"qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35", "gemma3n_text": "gemma3n"}
_PERMUTED = ("llama", "granite", "granitemoe", "granitehybrid", "smollm3")
_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_intermediate_size",
    "leading_dense_block_count": "num_dense_layers",
    "shortconv.l_cache": "conv_L_cache",
}


def write_gguf(path, metadata, tensors, kind="F32", tensors_in_a_part=0):
    """`kind` is the type of the layers' matrices. A tensor may also be a pair, of its bytes and its type."""
    metadata = {key: value for key, value in metadata.items() if value is not None}
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), split_max_tensors=tensors_in_a_part)
    for key, value in metadata.items():
        value_type = gguf.GGUFValueType.get_type(value)
        is_size = value_type == gguf.GGUFValueType.INT32
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_size else value_type)
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=gguf.GGMLQuantizationType[tensor[1]])
        else:
            is_matrix = (
                tensor.ndim > 1
                and name.startswith("blk.")
                and not re.search("conv1d|conv.conv|ssm_[ad]$|norm|_inp", name)
            )
            stored = gguf.GGMLQuantizationType[kind if is_matrix else "F32"]
            writer.add_tensor(name, gguf.quantize(tensor, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def contents_of(folder):
    """The metadata and the tensors of a checkpoint's GGUF file. Its tokenizer is always the tests' byte-level one."""
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config().to_dict()
    name = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    keys = {key: config.get(setting) for key, setting in _SIZES.items()}
    tensors = _tensors(folder, name, config)
    _add_rope(keys, tensors, config)
    keys["expert_count"] = config.get("num_local_experts", config.get("num_experts"))
    if name in ("granitehybrid", "lfm2", "lfm2moe", "qwen35"):
        _add_hybrid_keys(keys, tensors, name, config)
    if name in ("gemma3", "gemma3n", "gemma4", "phi3"):
        keys["attention.sliding_window"] = config["sliding_window"] or 0
    if name in ("gemma3", "gemma3n", "gemma4"):
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config["layer_types"]]
    if name == "smollm3":
        keys["attention.rope_pattern"] = [bool(rotates) for rotates in config["no_rope_layers"]]
    if name == "gemma3n":
        keys["attention.shared_kv_layers"] = float(config["num_kv_shared_layers"])
        keys["embedding_length_per_layer_input"] = config["hidden_size_per_layer_input"]
        shares = config["activation_sparsity_pattern"]
        keys["activation_sparsity_scale"] = [NormalDist().inv_cdf(share) if share else -np.inf for share in shares]
    if name == "gemma4":
        layers = range(config["num_hidden_layers"])
        keys["feed_forward_length"] = [len(tensors[f"blk.{layer}.ffn_up.weight"]) for layer in layers]
        keys["attention.shared_kv_layers"] = config["num_kv_shared_layers"]
        keys["embedding_length_per_layer_input"] = config["hidden_size_per_layer_input"]
        keys["attention.key_length_swa"] = len(tensors["blk.0.attn_q_norm.weight"])
        full_size = len(tensors[f"blk.{layers[-1]}.attn_q_norm.weight"])
        keys["attention.key_length"] = keys["attention.value_length"] = full_size
        tensors["rope_freqs.weight"] = np.where(np.arange(full_size // 2) < full_size // 8, 1, 1e30).astype(np.float32)
    metadata = {"general.architecture": name} | {f"{name}.{key}": value for key, value in keys.items()}
    return metadata | byte_level_metadata(config["vocab_size"]), tensors


def byte_level_metadata(size):
    definition = json.loads(byte_level_tokenizer().to_str())
    added = {token["id"]: token for token in definition["added_tokens"]}
    texts = {token: text for text, token in definition["model"]["vocab"].items()}
    texts |= {token: entry["content"] for token, entry in added.items()}
    kinds = dict.fromkeys(texts, gguf.TokenType.NORMAL)
    for token, entry in added.items():
        kinds[token] = gguf.TokenType.CONTROL if entry["special"] else gguf.TokenType.USER_DEFINED
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": [texts.get(token, f"[PAD{token}]") for token in range(size)],
        "tokenizer.ggml.token_type": [int(kinds.get(token, gguf.TokenType.UNUSED)) for token in range(size)],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in definition["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": END,
        "tokenizer.chat_template": TEMPLATE,
    }


def recorded_tokenizer(name):
    """The changes to `byte_level_metadata` that give one of the tokenizers whose ids llama.cpp recorded."""
    case = RECORDED["cases"][name]
    keys = (
        dict.fromkeys(["pre", "merges", "bos_token_id", "eos_token_id"]) | RECORDED["vocabularies"][case["vocabulary"]]
    )
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return metadata | case["metadata"] | {"tokenizer.chat_template": None}


def _tensors(folder, architecture, config):
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config["num_hidden_layers"])
    tensors = {}
    weights = _with_experts_stacked(safetensors.numpy.load_file(folder / "model.safetensors"))
    for name, values in _with_gates_apart(weights, config).items():
        name = name.replace("language_model.", "").replace("layer_scalar", "layer_scalar.weight")
        name = name.replace("dt_bias", "dt_proj.bias").replace("expert_bias", "expert_bias.bias")
        name = name.replace("correct_output_scale", "correct_output_scale.weight")
        if name.endswith(("conv1d.weight", "conv.conv.weight")):
            values = values[:, 0]
        if name.endswith("A_log"):
            values = -np.exp(values)
        if name.endswith(("mamba.A_log", "mamba.D", "mamba.norm.weight")):
            values = values[None] if "norm" in name else values[:, None]
        if ".linear_attn." in name:
            values = _with_value_heads_tiled(name, values, config)
        if architecture in _PERMUTED and (".q_proj." in name or ".k_proj." in name):
            heads = config["num_attention_heads" if ".q_proj." in name else "num_key_value_heads"]
            values = values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        if architecture in ("gemma3", "qwen35") and name.endswith("norm.weight") and "linear_attn" not in name:
            values = values + 1
        tensors[name if name.startswith("blk.") else names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    return tensors


def _with_experts_stacked(weights):
    experts = defaultdict(dict)
    for name in list(weights):
        if match := re.fullmatch(r"model\.layers\.(\d+)\..*experts\.(\d+)\.(\w+)\.weight", name):
            part = {"w1": "gate", "w3": "up", "w2": "down"}.get(match[3], match[3].removesuffix("_proj"))
            experts[f"blk.{match[1]}.ffn_{part}_exps.weight"][int(match[2])] = weights.pop(name)
        elif match := re.fullmatch(r"(model\.altup_\w+)\.(\d+)\.weight", name):  # Gemma 3n's are stacked too
            experts[f"{match[1]}.weight"][int(match[2])] = weights.pop(name)
    return weights | {name: np.stack([each[index] for index in sorted(each)]) for name, each in experts.items()}


def _with_gates_apart(weights, config):
    """Granite has each gate above its up."""
    shared_ending = "_shexp" if config.get("num_local_experts") else ""
    for name in list(weights):
        if match := re.fullmatch(r"model\.layers\.(\d+)\.(\w+)\.(in|out)put_linear\.weight", name):
            ending = shared_ending if match[2] == "shared_mlp" else "_exps"
            parts = ["gate", "up"] if match[3] == "in" else ["down"]
            for part, values in zip(parts, np.split(weights.pop(name), len(parts), axis=-2), strict=True):
                weights[f"blk.{match[1]}.ffn_{part}{ending}.weight"] = np.ascontiguousarray(values)
    return weights


def _with_value_heads_tiled(name, values, config):
    if "norm" in name:
        return values
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    rows = values.T if "out_proj" in name else values
    first = 2 * key_heads * config["linear_key_head_dim"] if "qkv" in name or "conv1d" in name else 0
    by_head = np.split(rows[first:], heads)
    group = heads // key_heads
    rows = np.concatenate([rows[:first], *(head for place in range(group) for head in by_head[place::group])])
    return np.ascontiguousarray(rows.T if "out_proj" in name else rows)


def _add_hybrid_keys(keys, tensors, name, config):
    attends = [kind in ("attention", "full_attention") for kind in config["layer_types"]]
    scan_keys = [f"ssm.{key}" for key in ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size")]
    if name == "qwen35":
        names = ("conv_kernel_dim", "key_head_dim", "num_key_heads", "num_value_heads")
        sizes = [config[f"linear_{size}"] for size in names]
        keys |= zip(scan_keys, [*sizes, sizes[-1] * config["linear_value_head_dim"]], strict=True)
        keys["attention.recurrent_layers"] = [not each for each in attends]
        keys["rope.dimension_count"] = config["head_dim"] // 4
        return
    keys["attention.head_count_kv"] = [config["num_key_value_heads"] * each for each in attends]
    if name == "granitehybrid":
        sizes = [config[f"mamba_{size}"] for size in ("d_conv", "d_state", "n_groups", "n_heads")]
        keys |= zip(scan_keys, [*sizes, config["mamba_expand"] * config["hidden_size"]], strict=True)
        keys["rope.scaling.finetuned"] = False
    else:
        keys["attention.layer_norm_rms_epsilon"] = config["norm_eps"]
        keys["feed_forward_length"] = len(tensors["blk.0.ffn_up.weight"])


def _add_rope(keys, tensors, config):
    ropes = config["rope_parameters"]
    rope = ropes.get("full_attention", ropes)
    keys["rope.freq_base"] = float(rope["rope_theta"])
    if "sliding_attention" in ropes:
        keys["rope.freq_base_swa"] = float(ropes["sliding_attention"]["rope_theta"])
    original = rope.get("original_max_position_embeddings")
    if rope["rope_type"] in ("linear", "yarn"):
        keys["rope.scaling.type"] = rope["rope_type"]
        keys["rope.scaling.factor"] = rope["factor"]
        keys["rope.scaling.original_context_length"] = original
        keys |= {f"rope.scaling.yarn_{name}": rope.get(name) for name in ("beta_fast", "beta_slow", "truncate")}
    elif rope["rope_type"] == "llama3":
        size = config["head_dim"]
        turns = original / (2 * np.pi * rope["rope_theta"] ** (np.arange(0, size, 2) / size))
        kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
        tensors["rope_freqs.weight"] = (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)
    elif rope["rope_type"] == "longrope":
        stretch = config["max_position_embeddings"] / original
        keys["rope.dimension_count"] = 2 * len(rope["long_factor"])
        keys["rope.scaling.original_context_length"] = original
        keys["rope.scaling.attn_factor"] = float(np.sqrt(1 + np.log(stretch) / np.log(original)))
        for length in ("long", "short"):
            tensors[f"rope_factors_{length}.weight"] = np.array(rope[f"{length}_factor"], np.float32)
