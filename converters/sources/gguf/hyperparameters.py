"""Spells a GGUF file's hyperparameters as a config.json does. Where a key is absent, llama.cpp's default holds."""

from statistics import NormalDist
from typing import Any

from converters.sources.config import Config
from converters.sources.gguf.tensors import GgufTensor
from edge.errors import CheckpointError

Settings = dict[str, Any]

_SLIDING = "sliding_attention"
FULL = "full_attention"
_GEMMA3_27B_LAYERS = 62
_UNROTATED = 1e20  # Gemma 4 divides a frequency by more than this to stop it


class Hyperparameters:
    """The `keys` of one architecture, without its prefix, and the tensors that say more about it."""

    def __init__(self, keys: Config, tensors: dict[str, GgufTensor]) -> None:
        self.keys = keys
        self.tensors = dict(tensors)  # those that hold settings are taken out, so that weights remain
        self.layers = self._stored_layers = keys.size("block_count")
        if self.layers > len(tensors):
            raise keys.refuse("block_count", f"there are only {len(tensors)} tensors: download it again")
        self.width = keys.size("embedding_length")
        self.heads = self.same_in_all_layers("attention.head_count")
        self.head_size = keys.size("attention.key_length", self.width // self.heads)

    def per_layer(self, key: str, default: int | None = None, least: int = 1) -> list[int]:
        """A size that is given once, or as a list with one for each layer."""
        if not self.keys.is_list(key):
            return [self.keys.size(key, default)] * self.layers
        values = self.keys.numbers(key, self._stored_layers)[: self.layers]
        if min(values) < least:
            raise self.keys.refuse(key, f"each should be {least} or more")
        return [int(value) for value in values]

    def same_in_all_layers(self, key: str, default: int | None = None, least: int = 1) -> int:
        """With a `least` of 0, some layers may lack the part that the size is for."""
        values = set(self.per_layer(key, default, least)) - {0}
        if len(values) != 1:
            raise self.keys.refuse(key, "edge-lm supports only one value for all layers, above 0")
        return values.pop()

    def has_any(self, name: str) -> bool:
        """Whether any layer has a tensor of this name."""
        return any(f"blk.{index}.{name}" in self.tensors for index in range(self.layers))

    def drop_last_layers(self, key: str) -> None:
        """Leave out as many layers as the key counts, with their tensors."""
        count = self.keys.get(key, int, 0)
        if not 0 <= count < self.layers:
            raise self.keys.refuse(key, f"there are only {self.layers} layers")
        prefixes = tuple(f"blk.{index}." for index in range(self.layers - count, self.layers))
        self.tensors = {name: tensor for name, tensor in self.tensors.items() if not name.startswith(prefixes)}
        self.layers -= count

    def flags(self, key: str) -> list[bool]:
        """A list with a truth value for each layer."""
        flags = self.keys.get(key, list)
        if len(flags) != self.layers or not all(flag in (0, 1) for flag in flags):
            raise self.keys.refuse(key, f"it should be {self.layers} truth values")
        return [bool(flag) for flag in flags]

    def take_factors(self, name: str) -> list[float]:
        """The divisors of the rotary frequencies that a tensor holds, or none if it is absent."""
        tensor = self.tensors.pop(f"{name}.weight", None)
        if tensor is None:
            return []
        factors = tensor.weight().read().ravel()
        if factors.min() <= 0:
            raise CheckpointError(f"{tensor.name} in {tensor.file} should be above 0: download it again")
        return [float(factor) for factor in factors]


def llama(model: Hyperparameters) -> Settings:
    """Llama 3's scaling of its frequencies is stored as a tensor."""
    settings = dense(model) | _biases(model)
    if factors := model.take_factors("rope_freqs"):
        if settings["rope_parameters"]["rope_type"] != "default":
            raise model.keys.refuse("rope.scaling.type", "edge-lm cannot combine that with the tensor rope_freqs")
        settings["rope_parameters"] |= {"rope_type": "factors", "factors": factors}
    return settings


def smollm3(model: Hyperparameters) -> Settings:
    settings = dense(model) | _biases(model)
    if "attention.rope_pattern" in model.keys:
        settings["no_rope_layers"] = [int(rotates) for rotates in model.flags("attention.rope_pattern")]
    return settings


def granite(model: Hyperparameters) -> Settings:
    """Also Granite 4 without Mamba layers or experts, whose files still give sizes for both."""
    keys = model.keys
    keys.expect(**{"rope.scaling.finetuned": True})  # here it says whether there are rotary positions
    keys.ignore("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size", "ssm.time_step_rank")
    keys.ignore("expert_shared_feed_forward_length")
    return llama(model) | granite_multipliers(model)


def granite_multipliers(model: Hyperparameters) -> Settings:
    keys = model.keys
    return {
        "attention_multiplier": keys.positive("attention.scale", model.head_size**-0.5),
        "embedding_multiplier": keys.positive("embedding_scale", 1.0),
        "residual_multiplier": keys.positive("residual_scale", 1.0),
        "logits_scaling": keys.positive("logit_scale", 1.0),
    }


def phi3(model: Hyperparameters) -> Settings:
    """LongRoPE's two sets of factors are stored as tensors."""
    keys = model.keys
    settings = sizes(model) | uniform_sizes(model)
    rope = partial_rope(model)
    if long_factors := model.take_factors("rope_factors_long"):
        if rope["rope_type"] != "default":
            raise keys.refuse("rope.scaling.type", "edge-lm cannot combine that with LongRoPE")
        rope |= {
            "rope_type": "longrope",
            "long_factor": long_factors,
            "short_factor": model.take_factors("rope_factors_short"),
            "attention_factor": keys.positive("rope.scaling.attn_factor", 1.0),
        }
    return settings | {
        "rope_parameters": rope,
        "original_max_position_embeddings": _original_context(model),
        "sliding_window": keys.get("attention.sliding_window", int, 0) or None,
    }


def gemma3(model: Hyperparameters) -> Settings:
    """The file lacks the scale of attention's scores. It follows from the head's size, except in the largest model."""
    settings = dense(model)
    window = model.keys.get("attention.sliding_window", int, 0)
    is_largest = model.layers == _GEMMA3_27B_LAYERS
    return settings | {
        "query_pre_attn_scalar": model.width // model.heads if is_largest else model.head_size,
        "sliding_window": window or None,
        "layer_types": _layer_types(model) if window else [FULL] * model.layers,
        "rope_parameters": {FULL: settings["rope_parameters"], _SLIDING: _sliding_rope(model)},
        "final_logit_softcapping": model.keys.get("final_logit_softcapping", float, 0.0) or None,
    }


def gemma3n(model: Hyperparameters) -> Settings:
    """The first files have the number of layers that share their keys and values as a float."""
    keys = model.keys
    keys.expect(**{"rope.dimension_count": model.head_size})
    settings = sizes(model)
    laurel = model.tensors.get("blk.0.laurel_l.weight")
    table = model.tensors.get("per_layer_token_embd.weight")
    return settings | {
        "layer_types": _layer_types(model, usual_period=5),
        "sliding_window": keys.size("attention.sliding_window"),
        "num_key_value_heads": model.same_in_all_layers("attention.head_count_kv", model.heads),
        "num_kv_shared_layers": int(keys.get("attention.shared_kv_layers", float)),
        "intermediate_size": model.per_layer("feed_forward_length"),
        "activation_sparsity_pattern": _sparsities(model),
        "altup_active_idx": keys.get("altup.active_idx", int, 0),
        "altup_num_inputs": keys.size("altup.num_inputs", 4),
        "laurel_rank": laurel.shape[0] if laurel else 1,  # the family reports a missing weight
        "hidden_size_per_layer_input": keys.size("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": table.shape[0] if table else 1,
        "rope_parameters": {FULL: _rope(model), _SLIDING: _sliding_rope(model)},
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 30.0) or None,
    }


def gemma4(model: Hyperparameters) -> Settings:
    """The keys that end in `_swa` are the sliding layers', and their plain counterparts the full layers'."""
    keys = model.keys
    keys.ignore("expert_feed_forward_length")
    settings = sizes(model)
    layer_types = _layer_types(model)
    if layer_types[-1] != FULL:
        raise keys.refuse("attention.sliding_window_pattern", "the last layer should have full attention")
    head_sizes = {FULL: model.head_size, _SLIDING: keys.size("attention.key_length_swa")}
    keys.expect(**{"attention.value_length_swa": head_sizes[_SLIDING], "rope.dimension_count": head_sizes[FULL]})
    keys.expect(**{"rope.dimension_count_swa": head_sizes[_SLIDING]})
    kv_heads = model.per_layer("attention.head_count_kv", model.heads)
    mlp_sizes = model.per_layer("feed_forward_length")
    return settings | {
        "layer_types": layer_types,
        "sliding_window": keys.size("attention.sliding_window"),
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(index): {"head_dim": head_sizes[layer_type], "num_key_value_heads": kv_heads[index]}
            for index, layer_type in enumerate(layer_types)
        },
        "intermediate_size": mlp_sizes[0],
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", int, 0),
        "attention_k_eq_v": f"blk.{layer_types.index(FULL)}.attn_v.weight" not in model.tensors,
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int),
        "vocab_size_per_layer_input": settings["vocab_size"],
        "rope_parameters": {FULL: _proportional_rope(model), _SLIDING: _sliding_rope(model)},
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 30.0) or None,
    }


def dense(model: Hyperparameters, *, hybrid: bool = False) -> Settings:
    """What Llama-like decoders share. It is all that Qwen needs."""
    model.keys.expect(**{"rope.dimension_count": model.head_size})
    return sizes(model) | uniform_sizes(model, hybrid=hybrid) | {"rope_parameters": _rope(model)}


def sizes(model: Hyperparameters) -> Settings:
    keys = model.keys
    keys.expect(**{key: 0 for key in ("expert_count", "expert_used_count") if not keys.was_read(key)})
    keys.expect(expert_group_count=0, expert_group_used_count=0, pooling_type=0)
    keys.expect(**{"attention.causal": True, "attention.value_length": model.head_size})
    keys.ignore("vocab_size")
    embedding = model.tensors.get("token_embd.weight")
    return {
        "vocab_size": embedding.shape[0] if embedding else 1,  # the family reports a missing weight
        "hidden_size": model.width,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "head_dim": model.head_size,
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": keys.size("context_length"),
        "tie_word_embeddings": "output.weight" not in model.tensors,
    }


def uniform_sizes(model: Hyperparameters, *, hybrid: bool = False) -> Settings:
    return {
        "intermediate_size": model.same_in_all_layers("feed_forward_length"),
        "num_key_value_heads": model.same_in_all_layers("attention.head_count_kv", model.heads, 0 if hybrid else 1),
    }


def _biases(model: Hyperparameters) -> Settings:
    return {"attention_bias": "blk.0.attn_q.bias" in model.tensors, "mlp_bias": "blk.0.ffn_up.bias" in model.tensors}


def _rope(model: Hyperparameters) -> Settings:
    keys = model.keys
    keys.ignore("rope.scaling.finetuned")
    rope: Settings = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base", 10_000.0)}
    kind = keys.choice("rope.scaling.type", ["none", "linear", "yarn"], "linear")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0.0))
    original_context = _original_context(model)
    if kind == "none" or factor in (0, 1):
        return rope
    if kind == "yarn":
        rope["original_max_position_embeddings"] = original_context
        rope["beta_fast"] = keys.positive("rope.scaling.yarn_beta_fast", 32.0)
        rope["beta_slow"] = keys.positive("rope.scaling.yarn_beta_slow", 1.0)
        rope["truncate"] = keys.get("rope.scaling.yarn_truncate", bool, True)
    return rope | {"rope_type": kind, "factor": factor}


def partial_rope(model: Hyperparameters) -> Settings:
    rotated = model.keys.size("rope.dimension_count", model.head_size)
    fraction = min((rotated + 0.5) / model.head_size, 1.0)  # the family rounds the count down
    return _rope(model) | {"partial_rotary_factor": fraction}


def _original_context(model: Hyperparameters) -> int:
    return model.keys.size("rope.scaling.original_context_length", model.keys.size("context_length"))


def _sliding_rope(model: Hyperparameters) -> Settings:
    return {"rope_type": "default", "rope_theta": model.keys.positive("rope.freq_base_swa", 10_000.0)}


def _proportional_rope(model: Hyperparameters) -> Settings:
    """Only the first frequencies turn. A tensor has a factor of 1 for each of those, and a vast one for the rest."""
    factors = model.take_factors("rope_freqs")
    turning = factors.count(1)
    if 2 * len(factors) != model.head_size or not all(factor > _UNROTATED for factor in factors[turning:]):
        raise model.keys.refuse("attention.key_length", "the tensor rope_freqs is not Gemma 4's for that size")
    return {
        "rope_type": "proportional",
        "rope_theta": model.keys.positive("rope.freq_base", 10_000.0),
        "partial_rotary_factor": (turning + 0.5) / len(factors),  # the family rounds the count down
    }


def _sparsities(model: Hyperparameters) -> list[float]:
    """The share of each MLP's gates that are zero. The file has its normal quantile, which for none is -infinity."""
    quantiles = model.keys.get("activation_sparsity_scale", list)
    if not all(isinstance(quantile, float) for quantile in quantiles):
        raise model.keys.refuse("activation_sparsity_scale", "it should be numbers")
    return [NormalDist().cdf(quantile) for quantile in quantiles]


def _layer_types(model: Hyperparameters, usual_period: int = 6) -> list[str]:
    """The file says which layers slide, or gives the period whose last layer does not."""
    key = "attention.sliding_window_pattern"
    if model.keys.is_list(key):
        slides = model.flags(key)
    else:
        period = model.keys.size(key, usual_period)
        slides = [(index + 1) % period > 0 for index in range(model.layers)]
    return [_SLIDING if sliding else FULL for sliding in slides]
