"""What the decoders in Llama's manner have in common. A family states only how it departs from that."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from converters import specs
from converters.families.module import Module
from converters.sources.config import Config

SLIDING, FULL = "sliding_attention", "full_attention"


class Dense:
    """The sizes in a config, and the parts that they give. `changes` replace fields of the spec that is returned."""

    def __init__(self, config: Config, model: Module, activation_key: str = "hidden_act") -> None:
        self._config, self._model = config, model
        self.width, self.inner = config.size("hidden_size"), config.size("intermediate_size")
        self.heads = config.size("num_attention_heads")
        self.kv_heads = config.divisor("num_key_value_heads", self.heads, self.heads)
        self.head_size = config.size("head_dim", self.width // self.heads)
        self.activation = config.choice(activation_key, specs.ACTIVATIONS, "silu")
        self.epsilon = config.positive("rms_norm_eps", 1e-6)
        self.layers = [model / "layers" / index for index in range(config.size("num_hidden_layers"))]

    def windows(self, size: int | None, slides: Sequence[bool]) -> list[int | None]:
        """Each layer's window. `layer_types`, if it is set, says which layers have one in place of `slides`."""
        usual = [SLIDING if size and sliding else FULL for sliding in slides]
        kinds = self._config.choices("layer_types", (SLIDING, FULL), usual)
        if size is None and SLIDING in kinds:
            raise self._config.refuse("layer_types", "no sliding window is in use")
        return [size if kind == SLIDING else None for kind in kinds]

    def attention(
        self, layer: Module, bias: bool = False, output_bias: bool = False, **changes: Any
    ) -> specs.Attention:
        """Reads a fused `qkv_proj` where the checkpoint has one."""
        part, queries, keys = layer / "self_attn", self.heads * self.head_size, self.kv_heads * self.head_size
        rows = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        if (part / "qkv_proj").exists():
            query, key, value = (part / "qkv_proj").fused_linears(list(rows.values()), self.width)
        else:
            query, key, value = ((part / name).linear(count, self.width, bias) for name, count in rows.items())
        output = (part / "o_proj").linear(self.width, queries, output_bias)
        sizes = self.heads, self.kv_heads, self.head_size
        return replace(specs.Attention(query, key, value, output, *sizes, scale=self.head_size**-0.5), **changes)

    def head_norms(self, layer: Module) -> dict[str, Any]:
        """The changes that normalise an attention's queries and keys."""
        query, key = ((layer / f"self_attn.{name}_norm").rms_norm(self.head_size, self.epsilon) for name in "qk")
        return {"query_norm": query, "key_norm": key}

    def norm(self, module: Module) -> specs.Norm:
        return module.rms_norm(self.width, self.epsilon)

    def mlp(self, layer: Module, bias: bool = False) -> specs.Mlp:
        return (layer / "mlp").gated_mlp(self.width, self.inner, self.activation, bias)

    def block(self, layer: Module, attention: specs.Attention, mlp: specs.Mlp | None = None) -> specs.Block:
        before, between = self.norm(layer / "input_layernorm"), self.norm(layer / "post_attention_layernorm")
        return specs.Block(before, attention, between, mlp or self.mlp(layer))

    def decoder(
        self, blocks: Sequence[specs.Block], tied: bool, embedding_scale: float = 1.0, head: str = "lm_head"
    ) -> specs.Decoder:
        checkpoint = self._model.checkpoint
        checkpoint.ignore_weights("*rotary_emb.inv_freq")  # old checkpoints store what the settings determine
        table = (self._model / "embed_tokens").weight(self._config.size("vocab_size"), self.width)
        return specs.Decoder(
            embedding=specs.Embedding(table, embedding_scale),
            blocks=blocks,
            norm=self.norm(self._model / "norm"),
            head=Module(checkpoint, head).head(table, tied),
            trained_context=self._config.size("max_position_embeddings", 2048),
        )
