"""What Llama-like decoders have in common. A family states only how it departs from that."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from converters import specs
from converters.families.module import Module
from converters.sources.config import Config

SLIDING = "sliding_attention"
FULL = "full_attention"
LINEAR = "linear_attention"


class Dense:
    """Reads the standard sizes from a config, and the standard parts of a decoder from its `model` module."""

    def __init__(self, config: Config, model: Module, activation_key: str = "hidden_act") -> None:
        self._config = config
        self._model = model
        self.width = config.size("hidden_size")
        self.intermediate_size = config.size("intermediate_size")
        self.heads = config.size("num_attention_heads")
        self.kv_heads = config.divisor("num_key_value_heads", self.heads, self.heads)
        self.head_size = config.size("head_dim", self.width // self.heads)
        self.activation = config.choice(activation_key, specs.ACTIVATIONS, "silu")
        self.epsilon = config.positive("rms_norm_eps", 1e-6)
        self.layers = [model / "layers" / index for index in range(config.size("num_hidden_layers"))]

    def windows(self, size: int | None, slides: Sequence[bool]) -> list[int | None]:
        """Each layer's sliding window, or None for full attention.

        `slides` says which layers have the window, unless the config's `layer_types` does.
        """
        usual = [SLIDING if size and sliding else FULL for sliding in slides]
        kinds = self._config.choices("layer_types", (SLIDING, FULL), usual)
        if size is None and SLIDING in kinds:
            raise self._config.refuse("layer_types", "no sliding window is in use")
        return [size if kind == SLIDING else None for kind in kinds]

    def attending(self, usual: Sequence[str], older_names: tuple[str, str] = (LINEAR, FULL)) -> list[bool]:
        """Whether each layer of a hybrid attends, by the config's `layer_types` or else the `usual` ones."""
        kinds = self._config.choices("layer_types", {LINEAR, FULL, *older_names}, usual)
        attending = [kind in (FULL, older_names[1]) for kind in kinds]
        if not any(attending):
            reason = "a bundle needs a layer that attends, whose cache tells the context's length"
            raise self._config.refuse("layer_types", reason)
        return attending

    def taps(self, key: str) -> int:
        """The length of a scan's convolution."""
        taps = self._config.size(key, 4)
        if taps < 2:
            raise self._config.refuse(key, "it should be above 1")
        return taps

    def attention(
        self, layer: Module, bias: bool = False, output_bias: bool = False, **changes: Any
    ) -> specs.Attention:
        """A layer's `self_attn`, with separate projections or a fused `qkv_proj`.

        `changes` set further fields of `specs.Attention`, such as `rotary` and `window`.
        """
        self_attn = layer / "self_attn"
        query_width = self.heads * self.head_size
        kv_width = self.kv_heads * self.head_size
        if (self_attn / "qkv_proj").exists():
            query, key, value = (self_attn / "qkv_proj").fused_linears([query_width, kv_width, kv_width], self.width)
        else:
            query = (self_attn / "q_proj").linear(query_width, self.width, bias)
            key = (self_attn / "k_proj").linear(kv_width, self.width, bias)
            value = (self_attn / "v_proj").linear(kv_width, self.width, bias)
        attention = specs.Attention(
            query=query,
            key=key,
            value=value,
            output=(self_attn / "o_proj").linear(self.width, query_width, output_bias),
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            scale=self.head_size**-0.5,
        )
        attention = replace(attention, **changes)
        return attention if attention.query_norm else _with_shared_scale(attention)

    def head_norms(self, layer: Module) -> dict[str, Any]:
        """A layer's `q_norm` and `k_norm`, as `changes` for `attention`."""
        return {
            "query_norm": (layer / "self_attn.q_norm").rms_norm(self.head_size, self.epsilon),
            "key_norm": (layer / "self_attn.k_norm").rms_norm(self.head_size, self.epsilon),
        }

    def norm(self, module: Module) -> specs.Norm:
        return module.rms_norm(self.width, self.epsilon)

    def mlp(self, layer: Module, bias: bool = False) -> specs.Mlp:
        return (layer / "mlp").gated_mlp(self.width, self.intermediate_size, self.activation, bias)

    def block(self, layer: Module, mixer: specs.Mixer, mlp: specs.FeedForward | None = None) -> specs.Block:
        """A pre-norm decoder layer. Without `mlp`, it has the standard one with no biases."""
        attention_norm = self.norm(layer / "input_layernorm")
        mlp_norm = self.norm(layer / "post_attention_layernorm")
        return specs.Block(attention_norm, mixer, mlp_norm, mlp or self.mlp(layer))

    def decoder(self, blocks: Sequence[specs.Block], tied: bool, embedding_scale: float = 1.0) -> specs.Decoder:
        """The whole decoder: `embed_tokens`, the blocks, the final `norm` and the head."""
        self._config.ignore("group_size_ratio")  # LongLoRA attends in groups only while it trains
        table, head = self._model.tables(self._config.size("vocab_size"), self.width, tied)
        return specs.Decoder(
            embedding=specs.Embedding(table, embedding_scale),
            blocks=blocks,
            norm=self.norm(self._model / "norm"),
            head=head,
            trained_context=self._config.size("max_position_embeddings", 2048),
        )


def _with_shared_scale(attention: specs.Attention) -> specs.Attention:
    """Fold about the root of the scores' scale into the keys, as a power of two, which changes no score.

    The rest goes into the queries. Their weights alone would become too small for the least scale that a quantised row
    can have, and use only a few of its levels.
    """
    assert attention.key
    factor = 2.0 ** round(math.log2(attention.scale) / 2)
    return replace(attention, key=attention.key.scaled(factor), scale=attention.scale / factor)
