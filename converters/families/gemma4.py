"""Gemma 4's decoder, with per-layer embeddings and layers that share keys and values. Its towers have a file each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from converters import specs
from converters.families import gemma4_audio, gemma4_vision
from converters.families.dense import FULL, SLIDING
from converters.families.module import Module
from converters.families.rotary import rotary_from
from converters.sources.checkpoint import Checkpoint
from converters.sources.config import Config

_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
}


class AttentionLayout(NamedTuple):
    """What may differ between the attention of one layer and the next."""

    layer_type: str
    kv_heads: int
    head_size: int
    rotary: specs.Rotary
    keys_are_values: bool = False


def read(checkpoint: Checkpoint) -> specs.Model:
    """The checkpoints of type `gemma4`, which may have a vision tower and an audio tower."""
    config = checkpoint.config
    model = Module(checkpoint, "model")
    config.ignore("eoa_token_index", "vision_soft_tokens_per_image")
    text = config.child("text_config")
    text.expect(pad_token_id=0)  # the rows of a picture or a clip take this token's per-layer embedding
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
    """The text-only checkpoints, of type `gemma4_text`."""
    tied = checkpoint.config.get("tie_word_embeddings", bool, True)
    return specs.Model(read_decoder(checkpoint.config, Module(checkpoint, "model"), tied), kind="gemma4")


def read_decoder(
    config: Config, model: Module, tied: bool, kv_sources: Mapping[str, int] | None = None
) -> specs.Decoder:
    """Read the text model.

    An assistant gives `kv_sources`: for each layer type, the main model's layer whose keys and values it reads.
    """
    config.expect(enable_moe_block=False)
    config.ignore("num_experts", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size")
    width = config.size("hidden_size", 2304)
    intermediate_size = config.size("intermediate_size", 9216)
    layer_count = config.size("num_hidden_layers", 30)
    epsilon = config.positive("rms_norm_eps", 1e-6)
    activation = config.choice("hidden_activation", specs.ACTIVATIONS, "gelu_pytorch_tanh")
    per_layer_width = config.get("hidden_size_per_layer_input", int, 256)
    double_wide = config.get("use_double_wide_mlp", bool, False)

    def block(layer: Module, attention: specs.Attention) -> specs.Block:
        shares_kv = attention.key is None
        mlp_size = 2 * intermediate_size if double_wide and shares_kv else intermediate_size
        mlp = (layer / "mlp").gated_mlp(width, mlp_size, activation)
        mix = per_layer_mix(layer, width, per_layer_width, activation, epsilon) if per_layer_width else None
        scale = float(layer.weight(1, name="layer_scalar").read()[0])
        return replace(layer.sandwich_block(attention, mlp, width, epsilon), per_layer=mix, scale=scale)

    table, head = model.tables(config.size("vocab_size", 262_144), width, tied)
    per_layer = None
    rows = config.get("vocab_size_per_layer_input", int, 262_144)
    if rows < table.shape[0] and per_layer_width:
        raise config.refuse("vocab_size_per_layer_input", "every token needs a row")
    if per_layer_width:
        per_layer = per_layer_embedding(model, rows, width, layer_count, per_layer_width, epsilon)
    bidirectional = "use_bidirectional_attention" in config
    if bidirectional:
        config.choice("use_bidirectional_attention", ["vision"])
    attentions = read_attentions(config, model, width, _layouts(config, layer_count), epsilon, kv_sources)
    return specs.Decoder(
        embedding=specs.Embedding(table, width**0.5),
        blocks=[block(model / "layers" / index, attention) for index, attention in enumerate(attentions)],
        norm=(model / "norm").rms_norm(width, epsilon),
        head=head,
        trained_context=config.size("max_position_embeddings", 131_072),
        per_layer=per_layer,
        logit_cap=config.positive("final_logit_softcapping") if "final_logit_softcapping" in config else None,
        bidirectional_images="sliding" if bidirectional else None,
    )


def per_layer_embedding(
    model: Module, rows: int, width: int, layer_count: int, per_layer_width: int, epsilon: float
) -> specs.PerLayerEmbedding:
    """The norm undoes the projection's division by the root of `width`, which therefore shows only in its epsilon."""
    total_width = layer_count * per_layer_width
    table = (model / "embed_tokens_per_layer").weight(rows, total_width)
    return specs.PerLayerEmbedding(
        embedding=specs.Embedding(table, per_layer_width**0.5),
        width=per_layer_width,
        projection=(model / "per_layer_model_projection").linear(total_width, width),
        norm=(model / "per_layer_projection_norm").rms_norm(per_layer_width, epsilon * width),
    )


def per_layer_mix(
    layer: Module, width: int, per_layer_width: int, activation: str, epsilon: float
) -> specs.PerLayerMix:
    return specs.PerLayerMix(
        gate=(layer / "per_layer_input_gate").linear(per_layer_width, width),
        activation=activation,
        projection=(layer / "per_layer_projection").linear(width, per_layer_width),
        norm=(layer / "post_per_layer_input_norm").rms_norm(width, epsilon),
    )


def _layouts(config: Config, layer_count: int) -> list[AttentionLayout]:
    default_types = [SLIDING if (index + 1) % 6 else FULL for index in range(layer_count)]
    layer_types = config.choices("layer_types", _ROPE, default_types)
    layer_types[-1] = FULL  # transformers forces this
    keys_are_values = config.get("attention_k_eq_v", bool, False)
    shapes = _head_shapes(config, layer_types, config.size("num_attention_heads", 8), keys_are_values)
    ropes = config.child("rope_parameters", _ROPE)
    ropes.ignore(*_ROPE)
    return [
        AttentionLayout(kind, kv_heads, size, rotary_from(ropes.child(kind), size), keys_are_values and kind == FULL)
        for kind, (kv_heads, size) in zip(layer_types, shapes, strict=True)
    ]


def read_attentions(
    config: Config,
    model: Module,
    width: int,
    layouts: Sequence[AttentionLayout],
    epsilon: float,
    kv_sources: Mapping[str, int] | None = None,
) -> list[specs.Attention]:
    """Each layer's attention. The last `num_kv_shared_layers` have no keys or values, and read an earlier layer's."""
    heads = config.size("num_attention_heads", 8)
    bias = config.get("attention_bias", bool, False)
    window = config.size("sliding_window", 512)
    own_kv_layers, kv_sources = _kv_sharing(config, [layout.layer_type for layout in layouts], kv_sources)
    attentions = []
    for index, (layer_type, kv_heads, head_size, rotary, keys_are_values) in enumerate(layouts):
        layer = model / "layers" / index / "self_attn"
        attention = specs.Attention(
            query=(layer / "q_proj").linear(heads * head_size, width, bias),
            key=None,
            value=None,
            output=(layer / "o_proj").linear(width, heads * head_size, bias),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            scale=1.0,
            rotary=rotary,
            query_norm=(layer / "q_norm").rms_norm(head_size, epsilon),
            window=window if layer_type == SLIDING else None,
        )
        if index >= own_kv_layers:
            model.checkpoint.ignore_weights(f"{layer.path}.[kv]_*")  # the released files keep them, unused
            attentions.append(replace(attention, shared_kv_layer=kv_sources[layer_type]))
            continue
        key = (layer / "k_proj").linear(kv_heads * head_size, width, bias)
        value = key if keys_are_values else (layer / "v_proj").linear(kv_heads * head_size, width, bias)
        key_norm = (layer / "k_norm").rms_norm(head_size, epsilon)
        value_norm = specs.Norm(None, epsilon)
        attentions.append(replace(attention, key=key, value=value, key_norm=key_norm, value_norm=value_norm))
    return attentions


def _kv_sharing(
    config: Config, layer_types: list[str], kv_sources: Mapping[str, int] | None
) -> tuple[int, Mapping[str, int]]:
    """The number of leading layers that have their own keys and values, and the layer that each type shares."""
    own_kv_layers = len(layer_types) - config.get("num_kv_shared_layers", int, 0)
    if kv_sources is None:
        kv_sources = {layer_type: index for index, layer_type in enumerate(layer_types[: max(own_kv_layers, 0)])}
        if kv_sources.keys() != set(layer_types):
            raise config.refuse("num_kv_shared_layers", "that leaves a kind of layer with no keys to share")
        return own_kv_layers, kv_sources
    if own_kv_layers not in (0, len(layer_types)):
        raise config.refuse("num_kv_shared_layers", "every layer of an assistant shares them")
    if missing := set(layer_types) - kv_sources.keys():
        raise config.refuse("layer_types", f"the main model has no {missing.pop()} layer: use its own assistant")
    return 0, kv_sources


def _head_shapes(config: Config, layer_types: list[str], heads: int, keys_are_values: bool) -> list[tuple[int, int]]:
    """Each layer's key-value heads and their size: from `per_layer_config`, or else from the older `global` keys."""
    kv_heads = config.divisor("num_key_value_heads", heads, 4)
    head_size = config.size("head_dim", 256)
    global_heads = config.divisor("num_global_key_value_heads", heads, kv_heads)
    full_heads = global_heads if keys_are_values else kv_heads
    full = (full_heads, config.size("global_head_dim", 512))
    if "per_layer_config" not in config:
        return [full if layer_type == FULL else (kv_heads, head_size) for layer_type in layer_types]
    overrides = config.child("per_layer_config")
    keys = {key.lstrip("0"): key for key in config.get("per_layer_config", dict)}  # they may be padded with zeros
    layer_keys = [keys.get(str(index).lstrip("0"), str(index)) for index in range(len(layer_types))]
    layers = [overrides.child(key) for key in layer_keys]
    return [
        (layer.divisor("num_key_value_heads", heads, kv_heads), layer.size("head_dim", head_size)) for layer in layers
    ]
