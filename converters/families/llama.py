"""Llama 2 and 3, and the models that share their type, such as SmolLM2 and TinyLlama."""

from converters import specs
from converters.families.dense import Dense
from converters.families.module import Module
from converters.families.rotary import read_rotary
from converters.sources.checkpoint import Checkpoint
from converters.sources.config import Config


def read(checkpoint: Checkpoint) -> specs.Model:
    tied = checkpoint.config.get("tie_word_embeddings", bool, False)
    return specs.Model(decoder(checkpoint.config, Module(checkpoint, "model"), tied))


def decoder(config: Config, model: Module, tied: bool) -> specs.Decoder:
    dense, stack = blocks(config, model)
    return dense.decoder(stack, tied)


def blocks(config: Config, model: Module) -> tuple[Dense, list[specs.Block]]:
    config.expect(rope_interleaved=False)
    config.ignore("is_llama_config", "pretraining_tp")
    dense = Dense(config, model)
    bias, mlp_bias = config.get("attention_bias", bool, False), config.get("mlp_bias", bool, False)
    rotary = read_rotary(config, dense.head_size)
    return dense, [
        dense.block(layer, dense.attention(layer, bias, bias, rotary=rotary), dense.mlp(layer, mlp_bias))
        for layer in dense.layers
    ]
