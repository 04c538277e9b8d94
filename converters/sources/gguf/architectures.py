"""For each of llama.cpp's architectures: its family, its tensors' names in transformers, and how they were changed."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from converters.sources.gguf import hyperparameters
from converters.sources.gguf.hyperparameters import Hyperparameters, Settings
from converters.sources.gguf.tensors import GgufTensor

_IN_LAYER = re.compile(r"blk\.(\d+)\.(.+)")
# The modules outside the layers, and those in a Llama layer. A weight and its bias keep their endings.
_OUTER_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_PHI3_NAMES = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_GEMMA3_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4_NAMES = _GEMMA3_NAMES | {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    settings: Callable[[Hyperparameters], Settings]
    layer_names: Mapping[str, str] = field(default_factory=dict)  # where they are not Llama's
    permutes: bool = False  # the rows of queries and keys are ordered for rotating neighbours, and not halves
    norm_offset: float = 0.0  # what was added to each norm's weights

    def restore(self, tensor: GgufTensor, settings: Settings) -> GgufTensor:
        """The tensor as transformers has it. One that has no place there keeps its name, and is refused as unread."""
        heads = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}
        module = tensor.name.rpartition(".")[0].rpartition(".")[2]
        if self.permutes and module in heads:
            tensor = replace(tensor, rotary_heads=settings[heads[module]])
        if module.endswith("norm"):
            tensor = replace(tensor, added=self.norm_offset)
        if in_layer := _IN_LAYER.fullmatch(tensor.name):
            name = _renamed(in_layer[2], {**_LAYER_NAMES, **self.layer_names})
            return replace(tensor, name=f"model.layers.{in_layer[1]}.{name}") if name else tensor
        return replace(tensor, name=_renamed(tensor.name, _OUTER_NAMES) or tensor.name)


def _renamed(name: str, names: Mapping[str, str]) -> str | None:
    """`names` has modules, and whole names where the ending differs too."""
    module, _, ending = name.rpartition(".")
    return f"{names[module]}.{ending}" if module in names else names.get(name)


ARCHITECTURES = {
    "gemma3": Architecture("gemma3_text", hyperparameters.gemma3, _GEMMA3_NAMES, norm_offset=1.0),
    "gemma4": Architecture("gemma4_text", hyperparameters.gemma4, _GEMMA4_NAMES),
    "granite": Architecture("granite", hyperparameters.granite, permutes=True),
    "llama": Architecture("llama", hyperparameters.llama, permutes=True),  # also Mistral and SmolLM2
    "phi3": Architecture("phi3", hyperparameters.phi3, _PHI3_NAMES),
    "qwen2": Architecture("qwen2", hyperparameters.dense),
    "qwen3": Architecture("qwen3", hyperparameters.dense),
    "smollm3": Architecture("smollm3", hyperparameters.smollm3, permutes=True),
}
