"""EAGLE heads, in the two formats that their authors publish: EAGLE's, which EAGLE-2 also uses, and EAGLE-3's."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from converters import specs
from converters.families.dense import Dense
from converters.families.module import Module
from converters.families.rotary import read_rotary
from converters.sources.checkpoint import Checkpoint
from converters.sources.config import Config
from converters.weights import Weight, stack
from edge.errors import CheckpointError

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")  # whatever the type, a head has Llama's layers

_TAPS = "eagle_aux_hidden_state_layer_ids"
_CURE = "use a head that was trained for this model"


def read(checkpoint: Checkpoint, model: specs.Model) -> specs.Eagle:
    config = checkpoint.config
    text = model.decoder
    if model.speech or model.synthesis:
        raise CheckpointError("a speech model cannot have an EAGLE head: leave out the drafter")
    vocabulary, width = text.embedding.table.shape
    width_key = "target_hidden_size" if "target_hidden_size" in config else "hidden_size"
    for key, size in {width_key: width, "vocab_size": vocabulary}.items():
        if config.size(key) != size:
            raise config.refuse(key, f"the model's is {size}: {_CURE}")
    config.expect(use_sliding_window=False, norm_before_residual=False)
    config.ignore("attention_bias", "bias", "mlp_bias", "qkv_bias")  # the weights show which layers have one
    config.ignore("layer_types", "max_window_layers", "sliding_window", "tie_word_embeddings")
    checkpoint.allow_pickles()
    if not Module(checkpoint, "fc").exists():
        advice = "a smaller model drafts through --draft-model"
        raise CheckpointError(f"{checkpoint.name} has no fc.weight, so it is not an EAGLE head: {advice}")
    dense = Dense(config, Module(checkpoint, ""))
    first = Module.first_of(checkpoint, "layers.0", "midlayer")
    layers = [first, *(Module(checkpoint, "layers") / index for index in range(1, len(dense.layers)))]
    table = _own_or_shared(text.embedding.table, Module(checkpoint, "embed_tokens"), dense.width)
    if (first / "hidden_norm").exists():
        return _read_eagle3(dense, layers, table, text)
    return _read_eagle1(dense, layers, table, text)


def _read_eagle1(dense: Dense, layers: Sequence[Module], table: Weight, text: specs.Decoder) -> specs.Eagle:
    """EAGLE: `fc` fuses the token's embedding with the model's last hidden state, and the first attention has no
    norm.
    """
    checkpoint = layers[0].checkpoint
    width = text.head.shape[1]
    scale = text.norm_scale
    checkpoint.config.expect(hidden_size=width)
    fuse = _linear(Module(checkpoint, "fc"), width, 2 * width)
    blocks = _blocks(dense, layers, specs.Norm(None, dense.epsilon), width)
    head = _own_or_shared(text.head, Module(checkpoint, "lm_head"), width)
    # The head was trained on hidden states without the scale in the model's norm, and its own must match the model's.
    if scale != 1:
        stored = fuse.weight
        columns = np.repeat(np.array([1, 1 / scale], np.float32), width)
        fuse = replace(fuse, weight=replace(stored, rows=lambda start, stop: stored.rows(start, stop) * columns))
        blocks[-1] = replace(blocks[-1], scale=scale)
    return specs.Eagle([len(text.blocks)], specs.Embedding(table), fuse, blocks, head)


def _read_eagle3(dense: Dense, layers: Sequence[Module], table: Weight, text: specs.Decoder) -> specs.Eagle:
    """EAGLE-3: `fc` fuses the hidden states of several layers, and the head may have a smaller vocabulary."""
    first = layers[0]
    checkpoint = first.checkpoint
    vocabulary, width = text.head.shape
    taps = _taps(checkpoint.config, len(text.blocks))
    draft_vocabulary = checkpoint.config.size("draft_vocab_size", vocabulary)
    # The first attention takes the embedding beside the hidden state, and each half has its own norm.
    gains = [(first / name).weight(dense.width) for name in ("input_layernorm", "hidden_norm")]
    return specs.Eagle(
        taps=taps,
        embedding=specs.Embedding(table),
        fuse=_linear(Module(checkpoint, "fc"), dense.width, len(taps) * width),
        blocks=_blocks(dense, layers, specs.Norm(stack(gains[0].name, gains), dense.epsilon), 2 * dense.width),
        head=Module(checkpoint, "lm_head").weight(draft_vocabulary, dense.width),
        norm=dense.norm(Module(checkpoint, "norm")),
        token_ids=_token_ids(checkpoint, draft_vocabulary, vocabulary),
    )


def _blocks(dense: Dense, layers: Sequence[Module], first_norm: specs.Norm, first_inputs: int) -> list[specs.Block]:
    """Llama's layers, except that the first attention has `first_norm` before it and `first_inputs` inputs."""
    rotary = read_rotary(layers[0].checkpoint.config, dense.head_size)
    size = dense.head_size

    def block(layer: Module, norm: specs.Norm, inputs: int) -> specs.Block:
        self_attn = layer / "self_attn"
        query = _linear(self_attn / "q_proj", dense.heads * size, inputs)
        key = _linear(self_attn / "k_proj", dense.kv_heads * size, inputs)
        value = _linear(self_attn / "v_proj", dense.kv_heads * size, inputs)
        output = _linear(self_attn / "o_proj", dense.width, dense.heads * size)
        attention = specs.Attention(query, key, value, output, dense.heads, dense.kv_heads, size, size**-0.5, rotary)
        mlp = dense.mlp(layer, _has_bias(layer / "mlp.up_proj"))
        return specs.Block(norm, attention, dense.norm(layer / "post_attention_layernorm"), mlp)

    later = (block(layer, dense.norm(layer / "input_layernorm"), dense.width) for layer in layers[1:])
    return [block(layers[0], first_norm, first_inputs), *later]


def _has_bias(module: Module) -> bool:
    return module.checkpoint.has(f"{module.path}.bias")


def _linear(module: Module, outputs: int, inputs: int) -> specs.Linear:
    return module.linear(outputs, inputs, _has_bias(module))


def _own_or_shared(table: Weight, module: Module, width: int) -> Weight:
    """The head's own table if it has one that differs from the model's `table`, and otherwise `table` itself.

    Most heads that store one of the model's tables store a copy, rounded to 16 bits.
    """
    if width == table.shape[1] and not module.exists():
        return table
    own = module.weight(table.shape[0], width)
    if own.shape != table.shape:
        return own
    pairs = zip(own.pieces(), table.pieces(), strict=True)
    is_copy = all(np.allclose(stored, original, rtol=2**-8, atol=2**-24) for stored, original in pairs)
    return table if is_copy else own


def _taps(config: Config, count: int) -> list[int]:
    """The layers whose inputs are the hidden states that EAGLE-3 reads, in a model of `count` layers.

    At the top of config.json, an id names the layer that takes a state. In `eagle_config`, it names the layer that
    makes it.
    """
    nested = config.child("eagle_config")
    nested.expect(use_aux_hidden_state=True, use_input_layernorm_in_first_layer=True, use_last_layernorm=True)
    nested.expect(use_mtp_layernorm=False)
    nested.ignore(_TAPS)
    for section, shift in ((config, 0), (nested, 1)):
        if ids := section.get(_TAPS, list, []):
            if not all(type(each) is int and 0 <= each < count - shift for each in ids) or len(set(ids)) < len(ids):
                raise section.refuse(_TAPS, f"they should be distinct layers from 0 to {count - shift - 1}: {_CURE}")
            return sorted(each + shift for each in ids)
    if not 2 < count // 2 < count - 3:
        raise CheckpointError(f"an EAGLE-3 head without {_TAPS} needs 7 layers, but the model has {count}: {_CURE}")
    return [2, count // 2, count - 3]


def _token_ids(checkpoint: Checkpoint, draft_vocabulary: int, vocabulary: int) -> Weight | None:
    """The token id of each row of a reduced head, or None if the head has the whole vocabulary.

    `d2t` holds what to add to each row's index. `t2d` only marks the same tokens, for training.
    """
    checkpoint.ignore_weights("t2d")
    if draft_vocabulary == vocabulary:
        checkpoint.ignore_weights("d2t")
        return None
    ids = np.arange(draft_vocabulary) + checkpoint.integers("d2t", draft_vocabulary)
    if ids.min() < 0 or ids.max() >= vocabulary or len(np.unique(ids)) < draft_vocabulary:
        raise CheckpointError(f"d2t in {checkpoint.name} does not lead to distinct tokens below {vocabulary}: {_CURE}")
    return Weight.computed("d2t", (draft_vocabulary, 1), lambda: ids)
