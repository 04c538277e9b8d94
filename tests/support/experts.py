"""Tiny mixtures of experts, from a config.json in its published spelling."""

import safetensors.torch
import torch
import transformers

from tests.support.families import save_published

# Each is a config of tests/support/families.py, and the changes that give it experts.
MIXTURES = {
    "Qwen3-MoE": (
        "Qwen3",
        {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
        | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": [], "router_aux_loss_coef": 0.001}
        | {"qkv_bias": False, "shared_expert_intermediate_size": 0, "use_qk_norm": True},  # as in Qwen3-Coder
    ),
    "Qwen3-MoE, partly dense": (
        "Qwen3",
        {"model_type": "qwen3_moe", "num_local_experts": 66, "num_experts_per_tok": 1, "moe_intermediate_size": 48}
        | {"decoder_sparse_step": 2, "mlp_only_layers": [3], "use_sliding_window": True, "sliding_window": 20}
        | {"num_hidden_layers": 4},
    ),
    "Granite MoE": (
        "Granite 3",
        {"model_type": "granitemoe", "num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 64},
    ),
    "Granite MoE, shared": (
        "Granite 3",
        {"model_type": "granitemoeshared", "num_local_experts": 4, "intermediate_size": 32}
        | {"shared_intermediate_size": 96, "position_embedding_type": "rope"},  # as transformers 4.57 saves it
    ),
    "Granite 4 H MoE": ("Granite 4 H", {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 32}),
    "LFM2-MoE": (
        "Mistral 0.3",  # for its rotary base alone
        {"model_type": "lfm2_moe", "layer_types": ["conv", "full_attention", "conv"], "conv_L_cache": 3}
        | {"conv_bias": False, "norm_eps": 1e-5, "num_dense_layers": 1, "moe_intermediate_size": 32}
        | {"num_experts": 6, "num_experts_per_tok": 2, "use_expert_bias": True, "norm_topk_prob": True}
        | {"routed_scaling_factor": 1.5},
    ),
}


def save_mixture(folder, name, **changes):
    """The weights have the names of the released checkpoints."""
    base, settings = MIXTURES[name]
    save_published(folder, base, **{"num_hidden_layers": 3} | settings | changes)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for key, weight in weights.items():
        if key.endswith("expert_bias"):  # a buffer, so it is still zero
            weight += 0.2 * torch.randn(weight.shape, generator=generator)
        elif (weight.ndim == 3 and "conv" not in key) or ".experts." in key:  # drawn as if all were one layer's inputs
            weight *= 1.5 * weight.shape[-1] ** -0.5 / weight.std()
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def resave_as_modules(source, folder):
    """Save the weights under the names of transformers' own modules, in which a layer's experts are fused."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    model.save_pretrained(folder, save_original_format=False)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder
