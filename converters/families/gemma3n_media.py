"""The Gemma 3n checkpoints that see and hear, and the embedders between their towers and their decoder."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from converters import specs
from converters.families import gemma3n, gemma3n_audio, mobilenet
from converters.families.image_processor import read_resampling
from converters.families.module import Module
from converters.sources.checkpoint import Checkpoint
from converters.sources.config import Config
from converters.weights import Floats, Weight, stack
from edge.bundle import media


class _Embedder(NamedTuple):
    """Embeds a tower's rows, which are its soft tokens, and a few hard tokens, such as the one that ends a picture."""

    soft: specs.Projector
    hard: Weight  # [tokens, the decoder's width]


def read(checkpoint: Checkpoint) -> specs.Model:
    config = checkpoint.config
    model = Module(checkpoint, "model")
    text = config.child("text_config")
    text.ignore("tie_word_embeddings")
    decoder = gemma3n.read_decoder(text, model / "language_model", config.get("tie_word_embeddings", bool, True))
    vocabulary, width = decoder.embedding.table.shape
    vision_config = config.child("vision_config")
    audio_config = config.child("audio_config")
    vision_config.assume(hidden_size=mobilenet.WIDTH, vocab_offset=262_144)
    audio_config.assume(hidden_size=1536, vocab_offset=262_272)
    # The vocabulary ends with the hard tokens of pictures, and then those of clips.
    sound = _embedder(audio_config, model / "embed_audio", width, end=vocabulary)
    sight = _embedder(vision_config, model / "embed_vision", width, end=audio_config.size("vocab_offset"))
    tail = stack("hard_embeddings", [sight.hard, sound.hard]).scaled(1 / decoder.embedding.scale)

    audio_markers = _markers(checkpoint, ("boa", 256_000), ("audio", 262_273), ("eoa", 262_272))
    last_token = sound.hard.part(sound.hard.shape[0] - 1, sound.hard.shape[0])
    return specs.Model(
        replace(decoder, embedding=replace(decoder.embedding, tail=tail)),
        vision=_vision(vision_config, model / "vision_tower.timm_model", sight.soft),
        audio=gemma3n_audio.read(audio_config, model / "audio_tower", audio_markers, sound.soft, last_token),
    )


def _embedder(config: Config, part: Module, text_width: int, end: int) -> _Embedder:
    """Read an embedder, whose hard tokens must be those just before `end`."""
    width = config.size("hidden_size")
    count = config.size("vocab_size", 128)
    epsilon = config.positive("rms_norm_eps", 1e-6)
    if config.size("vocab_offset") + count != end:
        raise config.refuse("vocab_offset", f"its {count} tokens should end where the next begin, at {end}")
    projection = (part / "embedding_projection").linear(text_width, width)
    table = (part / "embedding").weight(count, width)
    gains = (part / "hard_embedding_norm").weight(width)

    def normalized(rows: Floats) -> Floats:
        return np.asarray(rows / np.sqrt(np.square(rows).mean(axis=1, keepdims=True) + epsilon), np.float32)

    def hard_embeddings() -> Floats:
        rows = normalized(table.read()) * gains.read()
        return normalized(np.hstack([rows @ piece.T for piece in projection.weight.pieces()]))

    soft_norm = (part / "soft_embedding_norm").rms_norm(width, epsilon)
    soft = specs.Projector(soft_norm, projection, after=specs.Norm(None, epsilon))
    return _Embedder(soft, Weight.computed(table.name, (count, text_width), hard_embeddings))


def _markers(checkpoint: Checkpoint, *tokens: tuple[str, int]) -> media.Markers:
    """From the names and the usual ids of the tokens that open a medium, stand for its rows, and close it."""
    start, token, end = (checkpoint.token(f"{name}_token_id", usual) for name, usual in tokens)
    return media.Markers(token, token, prefix=f"\n\n{start}", suffix=f"{end}\n\n")


def _vision(config: Config, tower: Module, adapter: specs.Projector) -> specs.MobileNet:
    checkpoint = tower.checkpoint
    config.ignore("do_pooling", "label_names", "num_classes")  # those of a classifier, which the tower lacks
    grid = mobilenet.read_grid(config)
    if checkpoint.config.size("vision_soft_tokens_per_image", 256) != grid**2:
        raise checkpoint.config.refuse("vision_soft_tokens_per_image", f"the tower gives {grid**2}")
    processor = checkpoint.processor("image_processor")
    processor.assume(do_normalize=True)
    processor.expect(do_normalize=False)
    size = processor.child("size")
    side = size.size("height")
    size.expect(width=side)
    if side % mobilenet.LAST_STRIDE or 2 * side // mobilenet.LAST_STRIDE % grid:
        raise size.refuse("height", f"the tower's pixels would not pool evenly into {grid} by {grid} rows")
    markers = _markers(checkpoint, ("boi", 255_999), ("image", 262_145), ("eoi", 262_144))
    settings = media.Vision(markers, (side, side), read_resampling(processor, "bicubic"))
    spec = mobilenet.read_tower(tower, settings, grid, adapter)
    return replace(spec, norm=spec.norm.scaled(mobilenet.WIDTH**0.5))
