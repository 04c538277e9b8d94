"""A tiny checkpoint of each family, from a config.json in its published spelling."""

import json

import safetensors.torch
import torch
import transformers

from tests.support.checkpoints import (
    IMAGE,
    LLAMA,
    needs_transformers,
    randomize_decoder,
    save_tokenizer,
)

SLIDING, FULL = "sliding_attention", "full_attention"
SWITCH = 40
LONGROPE = {"short_factor": [1, 1.05, 1.1, 1.2, 1.3, 1.5], "long_factor": [1, 2, 4, 9, 20, 40]}
PHI = {"model_type": "phi3", "attention_bias": False, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "rope_theta": 10000.0}
QWEN = {"max_window_layers": 2, "use_sliding_window": False, "rope_theta": 1_000_000, "tie_word_embeddings": True}
GEMMA = {"model_type": "gemma3_text", "head_dim": 24, "sliding_window": 12, "query_pre_attn_scalar": 32}
GRANITE = {"attention_multiplier": 0.11, "embedding_multiplier": 12, "logits_scaling": 4, "residual_multiplier": 0.26}
LFM = {"model_type": "lfm2", "norm_eps": 1e-5, "conv_L_cache": 3, "conv_bias": False, "rope_theta": 1e6}
LFM |= {"block_dim": 64, "block_norm_eps": 1e-5, "conv_dim": 64, "num_heads": 4, "use_pos_enc": True}
LFM |= {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 32}
LFM |= {"block_mlp_init_scale": 1.0, "block_out_init_scale": 1.0, "block_use_swiglu": True}
LFM |= {"block_use_xavier_init": True, "conv_use_xavier_init": True}
QWEN_3_5 = {"model_type": "qwen3_5_text", "attn_output_gate": True, "full_attention_interval": 4, "head_dim": 32}
QWEN_3_5 |= {"linear_conv_kernel_dim": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 24}
QWEN_3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "mamba_ssm_dtype": "float32"}
QWEN_3_5 |= {"mlp_only_layers": [], "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
QWEN_3_5["rope_parameters"] = {"mrope_interleaved": True, "mrope_section": [2, 1, 1], "rope_type": "default"}
QWEN_3_5["rope_parameters"] |= {"rope_theta": 10_000_000, "partial_rotary_factor": 0.25}
GEMMA_3N = {"model_type": "gemma3n_text", "head_dim": 16, "sliding_window": 12, "final_logit_softcapping": 30.0}
GEMMA_3N |= {"layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2, "intermediate_size": [160, 96, 160, 128]}
GEMMA_3N |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 256, "laurel_rank": 8}
GEMMA_3N |= {"altup_active_idx": 0, "altup_coef_clip": 120.0, "altup_correct_scale": True, "altup_num_inputs": 4}
GEMMA_3N |= {"altup_lr_multiplier": 1.0, "activation_sparsity_pattern": [0.95, 0.5, 0.0, 0.0]}
GEMMA_3N |= {"rope_local_base_freq": 1e4, "rope_scaling": None, "rope_theta": 1e6, "query_pre_attn_scalar": 256}
CONFIGS = {
    "Llama 3.2": {
        "model_type": "llama",
        "head_dim": 16,
        "pretraining_tp": 1,
        "rope_theta": 500_000.0,
        "rope_scaling": {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | {"original_max_position_embeddings": 64},
        "tie_word_embeddings": True,
    },
    "Mistral 0.1": {"model_type": "mistral", "sliding_window": 20, "rope_theta": 10000.0},
    "Mistral 0.3": {"model_type": "mistral", "sliding_window": None, "rope_theta": 1e6},
    "Ministral": {
        "model_type": "mistral",
        "sliding_window": 9,
        "head_dim": 8,
        "layer_types": [FULL, SLIDING, SLIDING, SLIDING],
    },
    "Qwen2.5": QWEN | {"model_type": "qwen2", "sliding_window": 16, "use_mrope": False},
    "Qwen2, sliding": QWEN | {"model_type": "qwen2", "sliding_window": 16, "use_sliding_window": True},
    "Qwen2.5, YaRN": QWEN
    | {"model_type": "qwen2", "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}},
    "Qwen3": QWEN | {"model_type": "qwen3", "head_dim": 32, "sliding_window": None, "rope_scaling": None},
    "Qwen3, its own head size": {"model_type": "qwen3", "attention_bias": True},
    "Gemma 3": GEMMA
    | {"attn_logit_softcapping": None, "final_logit_softcapping": None, "cache_implementation": "hybrid"}
    | {"rope_local_base_freq": 10000, "rope_scaling": None, "rope_theta": 1_000_000, "sliding_window_pattern": 3},
    "Gemma 3, scaled": GEMMA
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "final_logit_softcapping": 3.0}
    | {"layer_types": [SLIDING, FULL] * 2, "_sliding_window_pattern": 6, "use_bidirectional_attention": False},
    "Gemma 3n": GEMMA_3N,
    "Phi-3": PHI | {"sliding_window": 31, "rope_scaling": None, "num_key_value_heads": 4},
    "Phi-3, su": PHI
    | {"hidden_size": 48, "original_max_position_embeddings": SWITCH, "rope_scaling": LONGROPE | {"type": "su"}},
    "Phi-4-mini": PHI
    | {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "mlp_bias": False, "sliding_window": 262_144}
    | {"partial_rotary_factor": 0.75, "original_max_position_embeddings": SWITCH, "tie_word_embeddings": True}
    | {"rope_scaling": LONGROPE | {"type": "longrope"}}
    | {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}},
    "SmolLM3": {"model_type": "smollm3", "no_rope_layer_interval": 4, "no_rope_layers": [1, 0, 1, 0]}
    | {"layer_types": [FULL] * 4, "max_window_layers": 28, "pretraining_tp": 2, "sliding_window": None},
    "SmolLM3, sliding": {"model_type": "smollm3", "use_sliding_window": True, "sliding_window": 10},
    "Granite 3": GRANITE | {"model_type": "granite", "tie_word_embeddings": True, "rope_theta": 1e7},
    "Granite 3, biases": GRANITE | {"model_type": "granite", "attention_bias": True, "mlp_bias": True},
    "Granite 4": GRANITE
    | {"model_type": "granitemoehybrid", "layer_types": ["attention"] * 4, "position_embedding_type": "rope"}
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96, "init_method": "mup"},
    "Granite 4 H": GRANITE
    | {"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention", "mamba"], "num_hidden_layers": 3}
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96, "init_method": "mup"}
    | {"position_embedding_type": "nope", "mamba_chunk_size": 256, "mamba_conv_bias": True, "mamba_proj_bias": False}
    | {"mamba_d_conv": 4, "mamba_d_head": "auto", "mamba_d_state": 24, "mamba_expand": 2}
    | {"time_step_min": 0.001, "time_step_max": 0.1}  # as transformers 5.2 to 5.10 save it
    | {"mamba_n_groups": 1, "mamba_n_heads": 8, "tie_word_embeddings": True},
    "Qwen3.5": QWEN_3_5
    | {"layer_types": ["linear_attention", FULL, "linear_attention"], "num_hidden_layers": 3}
    | {"tie_word_embeddings": True},
    "LFM2": LFM | {"block_ff_dim": 170, "conv_dim_out": 64, "full_attn_idxs": [2]},
    "LFM2.5": LFM
    | {"layer_types": ["conv", FULL, "conv", FULL], "tie_embedding": True, "conv_bias": True, "conv_L_cache": 4}
    | {"block__name_mlp": "parallel_mlp_merged", "full_attn_idxs": None, "output_softcap": 0.0},
}


def save_published(folder, name, **changes):
    """Leaves the config as it is given here. `resave` turns it into the newest spelling."""
    if name == "Phi-3, su":
        needs_transformers("5.27", "may not read this config")
    folder.mkdir()
    settings = json.dumps(LLAMA | {"num_hidden_layers": 4, "pad_token_id": 0} | CONFIGS[name] | changes)
    (folder / "config.json").write_text(settings)
    config = transformers.AutoConfig.from_pretrained(folder)
    randomize_decoder(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    (folder / "config.json").write_text(settings)
    save_tokenizer(folder)
    return folder


def save_qwen3_5(folder):
    """As released: the text model beside a vision tower, and weights for multi-token prediction."""
    folder.mkdir()
    text = LLAMA | CONFIGS["Qwen3.5"]
    vision = {"model_type": "qwen3_5", "depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 16, "deepstack_visual_indexes": []}
    settings = {"model_type": "qwen3_5", "text_config": text, "vision_config": vision, "tie_word_embeddings": True}
    settings |= {"image_token_id": IMAGE, "video_token_id": 441, "vision_start_token_id": 442}
    (folder / "config.json").write_text(json.dumps(settings))
    config = transformers.AutoConfig.from_pretrained(folder)
    randomize_decoder(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(settings))
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["mtp.fc.weight"] = torch.ones(64, 128)
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    save_tokenizer(folder)
    return folder


def with_outliers(folder, size=30):
    """Makes two channels of a decoder's stream large, and their gains small, as training does."""
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    channels = [3, 20]
    for name, weight in weights.items():
        if "vision" in name:
            continue
        if name.endswith("embed_tokens.weight"):
            weight[:, channels] += size * weight.std()
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[channels] *= 10
        elif name.endswith(("input_layernorm.weight", "post_attention_layernorm.weight", "model.norm.weight")):
            weight[channels] /= 30
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
