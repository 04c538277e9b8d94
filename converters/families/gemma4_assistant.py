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
        raise _misfit(checkpoint, "it drafts only for Gemma 4")
    config, text = checkpoint.config, checkpoint.config.child("text_config")
    config.ignore(*gemma4.MEDIA_TOKENS)
    text.ignore("tie_word_embeddings")
    text.assume(hidden_size_per_layer_input=0)
    text.expect(hidden_size_per_layer_input=0, use_double_wide_mlp=False)
    vocabulary, outer = main.decoder.embedding.table.shape
    if (given := config.size("backbone_hidden_size", 1536)) != outer:
        raise _misfit(checkpoint, f"it reads hidden states of {given:,} entries, not {outer:,}")
    if (given := text.size("vocab_size", 262_144)) != vocabulary:
        raise _misfit(checkpoint, f"its vocabulary has {given:,} tokens, not {vocabulary:,}")

    attentions = [block.mixer for block in main.decoder.blocks]
    lenders = {SLIDING if each.window else FULL: index for index, each in enumerate(attentions) if each.key}
    tied = config.get("tie_word_embeddings", bool, True)
    own = gemma4.read_decoder(text, Module(checkpoint, "model"), tied, lenders)
    for attention in (block.mixer for block in own.blocks):
        assert attention.shared_kv_layer is not None
        wanted, found = (
            f"{each.kv_heads} x {each.head_size}" for each in (attention, attentions[attention.shared_kv_layer])
        )
        if wanted != found:
            raise _misfit(
                checkpoint, f"it reads keys of {wanted} entries from layer {attention.shared_kv_layer}, not {found}"
            )
        if attention.rotary and attention.rotary.switch:
            raise text.refuse("rope_parameters", "an assistant's frequencies cannot change with the length")
    width = own.head.shape[1]
    return specs.Assistant(
        inward=Module(checkpoint, "pre_projection").linear(width, 2 * outer),
        blocks=own.blocks,
        norm=own.norm,
        outward=Module(checkpoint, "post_projection").linear(outer, width),
        head=own.head,
        clusters=_clusters(checkpoint, vocabulary, width),
    )


def _clusters(checkpoint: Checkpoint, vocabulary: int, width: int) -> specs.Clusters | None:
    config = checkpoint.config
    if not config.get("use_ordered_embeddings", bool, False):
        config.ignore("num_centroids", "centroid_intermediate_top_k")
        return None
    count = config.divisor("num_centroids", vocabulary, 2048)
    if (chosen := config.size("centroid_intermediate_top_k", 32)) > count:
        raise config.refuse("centroid_intermediate_top_k", f"there are only {count} centroids")
    tokens = checkpoint.integers(_ORDERING, vocabulary)
    if not np.array_equal(np.sort(tokens), np.arange(vocabulary)):
        raise CheckpointError(f"{_ORDERING} in {checkpoint.name} does not list each token once: it is damaged")
    centroids = Module(checkpoint, "masked_embedding.centroids").weight(count, width)
    return specs.Clusters(centroids, tokens.reshape(count, -1), chosen)


def _misfit(checkpoint: Checkpoint, reason: str) -> CheckpointError:
    return CheckpointError(f"{checkpoint.name} does not fit this model, as {reason}: use the model's own assistant")
