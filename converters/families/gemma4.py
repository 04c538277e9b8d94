"""Gemma 4's decoder, with per-layer embeddings and layers that share keys and values. Its towers have a file each."""

from collections.abc import Mapping
from dataclasses import replace

from converters import specs
from converters.families import gemma4_audio, gemma4_vision
from converters.families.dense import FULL, SLIDING
from converters.families.module import Module
from converters.families.rotary import rotary_from
from converters.sources.checkpoint import Checkpoint
from converters.sources.config import Config

MEDIA_TOKENS = tuple(f"{name}_token_id" for name in ("audio", "boa", "eoa", "image", "boi", "eoi", "video"))
_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
}


def read(checkpoint: Checkpoint) -> specs.Model:
    config, model = checkpoint.config, Module(checkpoint, "model")
    config.ignore(*MEDIA_TOKENS, "eoa_token_index", "vision_soft_tokens_per_image")
    text = config.child("text_config")
    text.expect(pad_token_id=0)  # whose per-layer row stands for each row of a picture or a clip
    text.ignore("tie_word_embeddings")
    decoder = read_decoder(text, model / "language_model", config.get("tie_word_embeddings", bool, True))
    width = decoder.embedding.table.shape[1]
    return specs.Model(
        decoder,
        vision=gemma4_vision.read(config.child("vision_config"), model, width) if "vision_config" in config else None,
        audio=gemma4_audio.read(config.child("audio_config"), model, width) if "audio_config" in config else None,
        kind="gemma4",
    )


def read_text(checkpoint: Checkpoint) -> specs.Model:
    tied = checkpoint.config.get("tie_word_embeddings", bool, True)
    return specs.Model(read_decoder(checkpoint.config, Module(checkpoint, "model"), tied), kind="gemma4")


def read_decoder(config: Config, model: Module, tied: bool, lenders: Mapping[str, int] | None = None) -> specs.Decoder:
    """With `lenders`, every layer reads the keys and values of another model: of that layer for each kind."""
    config.expect(enable_moe_block=False)
    config.ignore("num_experts", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size")
    width, inner = config.size("hidden_size", 2304), config.size("intermediate_size", 9216)
    count, epsilon = config.size("num_hidden_layers", 30), config.positive("rms_norm_eps", 1e-6)
    activation = config.choice("hidden_activation", specs.ACTIVATIONS, "gelu_pytorch_tanh")
    extra, doubled = config.get("hidden_size_per_layer_input", int, 256), config.get("use_double_wide_mlp", bool, False)

    def block(layer: Module, attention: specs.Attention) -> specs.Block:
        mlp = (layer / "mlp").gated_mlp(width, inner * (2 if doubled and not attention.key else 1), activation)
        mix = _per_layer_mix(layer, width, extra, activation, epsilon) if extra else None
        scale = float(layer.weight(1, name="layer_scalar").read()[0])
        return replace(layer.sandwich_block(attention, mlp, width, epsilon), per_layer=mix, scale=scale)

    vocabulary = config.size("vocab_size", 262_144)
    table = (model / "embed_tokens").weight(vocabulary, width)
    per_layer = None
    if (rows := config.get("vocab_size_per_layer_input", int, 262_144)) < vocabulary and extra:
        raise config.refuse("vocab_size_per_layer_input", "every token needs a row")
    if extra:
        per_layer = specs.PerLayerEmbedding(
            embedding=specs.Embedding((model / "embed_tokens_per_layer").weight(rows, count * extra), extra**0.5),
            width=extra,
            projection=(model / "per_layer_model_projection").linear(count * extra, width).scaled(width**-0.5),
            norm=(model / "per_layer_projection_norm").rms_norm(extra, epsilon),
        )
    bidirectional = "use_bidirectional_attention" in config and config.choice("use_bidirectional_attention", ["vision"])
    attentions = _attentions(config, model, width, count, epsilon, lenders)
    return specs.Decoder(
        embedding=specs.Embedding(table, width**0.5),
        blocks=[block(model / "layers" / index, attention) for index, attention in enumerate(attentions)],
        norm=(model / "norm").rms_norm(width, epsilon),
        head=Module(model.checkpoint, "lm_head").head(table, tied),
        trained_context=config.size("max_position_embeddings", 131_072),
        per_layer=per_layer,
        logit_cap=config.positive("final_logit_softcapping") if "final_logit_softcapping" in config else None,
        bidirectional_images="sliding" if bidirectional else None,
    )


def _per_layer_mix(layer: Module, width: int, extra: int, activation: str, epsilon: float) -> specs.PerLayerMix:
    return specs.PerLayerMix(
        gate=(layer / "per_layer_input_gate").linear(extra, width),
        activation=activation,
        projection=(layer / "per_layer_projection").linear(width, extra),
        norm=(layer / "post_per_layer_input_norm").rms_norm(width, epsilon),
    )


def _attentions(
    config: Config, model: Module, width: int, count: int, epsilon: float, lenders: Mapping[str, int] | None
) -> list[specs.Attention]:
    kinds = config.choices("layer_types", _ROPE, [SLIDING if (index + 1) % 6 else FULL for index in range(count)])
    kinds[-1] = FULL  # transformers forces this
    heads, bias = config.size("num_attention_heads", 8), config.get("attention_bias", bool, False)
    window, keys_are_values = config.size("sliding_window", 512), config.get("attention_k_eq_v", bool, False)
    own, lenders = _sharing(config, kinds, lenders)
    ropes = config.child("rope_parameters", _ROPE)
    ropes.ignore(*_ROPE)
    attentions = []
    for index, (kv_heads, size) in enumerate(_head_shapes(config, kinds, heads, keys_are_values)):
        layer, kind = model / "layers" / index / "self_attn", kinds[index]
        attention = specs.Attention(
            query=(layer / "q_proj").linear(heads * size, width, bias),
            key=None,
            value=None,
            output=(layer / "o_proj").linear(width, heads * size, bias),
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            scale=1.0,
            rotary=rotary_from(ropes.child(kind), size),
            query_norm=(layer / "q_norm").rms_norm(size, epsilon),
            window=window if kind == SLIDING else None,
        )
        if index >= own:
            model.checkpoint.ignore_weights(f"{layer.path}.[kv]_*")  # the released files keep them, unused
            attentions.append(replace(attention, shared_kv_layer=lenders[kind]))
            continue
        key = (layer / "k_proj").linear(kv_heads * size, width, bias)
        value = key if keys_are_values and kind == FULL else (layer / "v_proj").linear(kv_heads * size, width, bias)
        key_norm, value_norm = (layer / "k_norm").rms_norm(size, epsilon), specs.Norm(None, epsilon)
        attentions.append(replace(attention, key=key, value=value, key_norm=key_norm, value_norm=value_norm))
    return attentions


def _sharing(config: Config, kinds: list[str], lenders: Mapping[str, int] | None) -> tuple[int, Mapping[str, int]]:
    """How many layers, from the first, have keys and values of their own, and whose the rest read for each kind."""
    own = len(kinds) - config.get("num_kv_shared_layers", int, 0)
    if lenders is None:
        lenders = {kind: index for index, kind in enumerate(kinds[: max(own, 0)])}
        if lenders.keys() != set(kinds):
            raise config.refuse("num_kv_shared_layers", "that leaves a kind of layer with no keys to share")
        return own, lenders
    if own not in (0, len(kinds)):
        raise config.refuse("num_kv_shared_layers", "every layer of an assistant shares them")
    if missing := set(kinds) - lenders.keys():
        raise config.refuse("layer_types", f"the main model has no {missing.pop()} layer: use its own assistant")
    return 0, lenders


def _head_shapes(config: Config, kinds: list[str], heads: int, keys_are_values: bool) -> list[tuple[int, int]]:
    """Each layer's key-value heads and their size: from `per_layer_config`, or else from the older `global` keys."""
    kv_heads, size = config.divisor("num_key_value_heads", heads, 4), config.size("head_dim", 256)
    global_heads = config.divisor("num_global_key_value_heads", heads, kv_heads)
    full = global_heads if keys_are_values else kv_heads, config.size("global_head_dim", 512)
    if "per_layer_config" not in config:
        return [full if kind == FULL else (kv_heads, size) for kind in kinds]
    overrides = config.child("per_layer_config")
    keys = {key.lstrip("0"): key for key in config.get("per_layer_config", dict)}  # they may be padded with zeros
    layers = [overrides.child(keys.get(str(index).lstrip("0"), str(index))) for index in range(len(kinds))]
    return [(layer.divisor("num_key_value_heads", heads, kv_heads), layer.size("head_dim", size)) for layer in layers]
