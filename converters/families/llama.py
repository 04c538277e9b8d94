"""Llama 2 and 3, and the models that share their type, such as SmolLM2 and TinyLlama."""

from converters import specs
from converters.families.dense import Dense
from converters.families.module import Module
from converters.families.rotary import read_rotary
from converters.sources.checkpoint import Checkpoint
from converters.sources.config import Config


def read(checkpoint: Checkpoint) -> specs.Model:
    tied = checkpoint.config.get("tie_word_embeddings", bool, False)
    return specs.Model(read_decoder(checkpoint.config, Module(checkpoint, "model"), tied))


def read_decoder(config: Config, model: Module, tied: bool) -> specs.Decoder:
    """A Llama decoder under `model`. Idefics3 has one too."""
    dense, blocks = read_blocks(config, model)
    return dense.decoder(blocks, tied)


def read_blocks(config: Config, model: Module) -> tuple[Dense, list[specs.Block]]:
    """Llama's layers, and the `Dense` that read them. Chatterbox has these with its own embedding and head."""
    config.expect(rope_interleaved=False)
    config.ignore("is_llama_config")
    dense = Dense(config, model)
    attention_bias = config.get("attention_bias", bool, False)
    mlp_bias = config.get("mlp_bias", bool, False)
    rotary = read_rotary(config, dense.head_size)
    blocks = []
    for layer in dense.layers:
        attention = dense.attention(layer, bias=attention_bias, output_bias=attention_bias, rotary=rotary)
        blocks.append(dense.block(layer, attention, dense.mlp(layer, mlp_bias)))
    return dense, blocks
