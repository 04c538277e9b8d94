"""Gemma 4's assistant: a few layers that draft tokens from the main model's last hidden state, keys and values."""

import numpy as np

from converters import specs
from converters.families import gemma4
from converters.families.dense import FULL, SLIDING
from converters.families.module import Module
from converters.sources.checkpoint import Checkpoint
from edge.errors import CheckpointError

MODEL_TYPE = "gemma4_assistant"
_ORDERING = "masked_embedding.token_ordering"


def read(checkpoint: Checkpoint, main: specs.Model) -> specs.Assistant:
    if main.kind != "gemma4":
        raise _mismatch(checkpoint, "it drafts only for Gemma 4")
    config = checkpoint.config
    text = checkpoint.config.child("text_config")
    text.ignore("tie_word_embeddings")
    text.assume(hidden_size_per_layer_input=0)
    text.expect(hidden_size_per_layer_input=0, use_double_wide_mlp=False)
    vocabulary, main_width = main.decoder.embedding.table.shape
    backbone_width = config.size("backbone_hidden_size", 1536)
    if backbone_width != main_width:
        raise _mismatch(checkpoint, f"it reads hidden states of {backbone_width:,} entries, not {main_width:,}")
    own_vocabulary = text.size("vocab_size", 262_144)
    if own_vocabulary != vocabulary:
        raise _mismatch(checkpoint, f"its vocabulary has {own_vocabulary:,} tokens, not {vocabulary:,}")

    attentions = [block.attention for block in main.decoder.blocks]
    # Each layer reads the main model's last layer of its type that has keys of its own.
    kv_sources = {SLIDING if each.window else FULL: index for index, each in enumerate(attentions) if each.key}
    tied = config.get("tie_word_embeddings", bool, True)
    decoder = gemma4.read_decoder(text, Module(checkpoint, "model"), tied, kv_sources)
    for attention in (block.attention for block in decoder.blocks):
        assert attention.shared_kv_layer is not None
        source = attentions[attention.shared_kv_layer]
        wanted = f"{attention.kv_heads} x {attention.head_size}"
        found = f"{source.kv_heads} x {source.head_size}"
        if wanted != found:
            raise _mismatch(
                checkpoint, f"it reads keys of {wanted} entries from layer {attention.shared_kv_layer}, not {found}"
            )
        if attention.rotary and attention.rotary.switch:
            raise text.refuse("rope_parameters", "an assistant's frequencies cannot change with the length")
    width = decoder.head.shape[1]
    return specs.Assistant(
        inward=Module(checkpoint, "pre_projection").linear(width, 2 * main_width),
        blocks=decoder.blocks,
        norm=decoder.norm,
        outward=Module(checkpoint, "post_projection").linear(main_width, width),
        head=decoder.head,
        clusters=_clusters(checkpoint, vocabulary, width),
    )


def _clusters(checkpoint: Checkpoint, vocabulary: int, width: int) -> specs.Clusters | None:
    """With `use_ordered_embeddings`, the clusters of tokens, of which only the best few get logits."""
    config = checkpoint.config
    if not config.get("use_ordered_embeddings", bool, False):
        config.ignore("num_centroids", "centroid_intermediate_top_k")
        return None
    count = config.divisor("num_centroids", vocabulary, 2048)
    chosen = config.size("centroid_intermediate_top_k", 32)
    if chosen > count:
        raise config.refuse("centroid_intermediate_top_k", f"there are only {count} centroids")
    tokens = checkpoint.integers(_ORDERING, vocabulary)
    if not np.array_equal(np.sort(tokens), np.arange(vocabulary)):
        raise CheckpointError(f"{_ORDERING} in {checkpoint.name} does not list each token once: it is damaged")
    centroids = Module(checkpoint, "masked_embedding.centroids").weight(count, width)
    return specs.Clusters(centroids, tokens.reshape(count, -1), chosen)


def _mismatch(checkpoint: Checkpoint, reason: str) -> CheckpointError:
    return CheckpointError(f"{checkpoint.name} does not fit this model, as {reason}: use the model's own assistant")
