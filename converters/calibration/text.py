"""The token ids to calibrate on: a user's text or examples, or what the model writes itself."""

import contextlib
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import edge
from converters import specs
from converters.calibration.examples import render_examples
from converters.chat import Chat
from converters.networks.model import build
from converters.quantize import RECIPES
from converters.sources.prose import read_prose
from converters.sources.tokenizer import load_tokenizer
from edge.bundle.container import Kind, Part, write_bundle
from edge.bundle.metadata import Extras, Metadata, metadata_parts
from edge.dataset import SUFFIXES
from edge.disk_cache import cache_in
from edge.errors import TemplateError, UsageError

TokenMatrix = NDArray[np.int32]  # [sequences, tokens]

_LONGEST_SEQUENCE = 256
_SHORTEST_SEQUENCE = 16
_TOKENS_PER_INPUT = 4  # of the widest layer, whose inputs' covariance is the hardest to estimate
_MOST_TOKENS = 8192
_GIVEN_FACTOR = 4  # a user's text takes no time to write, so more of it is read
_LEAST_GIVEN = 512
_OPENINGS = ("The", "When")
_REQUEST = "Write about anything you like: a story, an explanation, a letter or some code."


def _text_shape(spec: specs.Decoder) -> tuple[int, int]:
    """Choose how many sequences a model of this size needs, and of how many tokens."""
    widest = max(max(mlp.down.weight.shape) for block in spec.blocks for mlp in block.mlp.mlps)
    tokens = min(_TOKENS_PER_INPUT * widest, _MOST_TOKENS)
    length = min(max(tokens // 12, _SHORTEST_SEQUENCE), _LONGEST_SEQUENCE, spec.trained_context - 1)
    return max(tokens // length, len(_OPENINGS) + 1), length


def read_text(spec: specs.Decoder, chat: Chat, file: str | os.PathLike[str]) -> TokenMatrix:
    """Take windows of the file, spread evenly over it if it is longer than is needed."""
    has_examples = Path(file).suffix.lower() in SUFFIXES
    texts = render_examples(file, chat.template, chat.system) if has_examples else [read_prose("calibration", file)]
    tokenizer = load_tokenizer(chat.tokenizer.definition)
    ids = [token for text in texts for token in tokenizer.encode(text, add_special_tokens=False).ids]
    rows = spec.embedding.table.shape[0]
    if len(ids) < _LEAST_GIVEN:
        raise UsageError(
            f"{file} is too short to calibrate on, with {len(ids)} of the {_LEAST_GIVEN} tokens needed: "
            "give a longer text, or leave out --calibration"
        )
    if max(ids) >= rows:
        raise UsageError(f"{file} has token {max(ids)}, for which the model has no embedding: take it out of the text")
    count, length = _text_shape(spec)
    start = [] if chat.start_token is None else [chat.start_token]
    step = length - len(start)
    windows = min(math.ceil(len(ids) / step), _GIVEN_FACTOR * count)
    firsts = np.linspace(0, len(ids) - step, windows).astype(int)
    return np.array([start + ids[first : first + step] for first in firsts], np.int32)


def sample_text(spec: specs.Decoder, chat: Chat, advance: Callable[[float], None]) -> TokenMatrix:
    """Draw seeded samples from the decoder in int8. `advance` gets the fraction that is done."""
    count, length = _text_shape(spec)
    sequences: list[list[int]] = []
    # An exception keeps the bundle mapped, and Windows then cannot remove it.
    with tempfile.TemporaryDirectory(prefix="edge-calibration-", ignore_cleanup_errors=True) as folder:
        path = _write_decoder_bundle(spec, chat, length + 1, Path(folder, "decoder.litertlm"))
        with cache_in(folder), edge.Engine(path, prefix_cache_mb=0) as engine:
            prompts = _prompts(engine, chat, length // 2)
            for index, prompt in enumerate(prompts):
                wanted = (count - len(sequences)) // (len(prompts) - index)
                options = {"max_tokens": length - len(prompt), "temperature": 1.0, "seed": len(sequences)}
                replies = engine.session().candidates(prompt, wanted, ignore_eos=True, **options)
                sequences += [prompt + reply.token_ids for reply in replies]
                advance(len(sequences) / count)
    return np.array(sequences, np.int32)


def _prompts(engine: edge.Engine, chat: Chat, longest: int) -> list[list[int]]:
    """Make two prompts for running text and, with a template, one for a reply, so a chat's tokens are seen too."""
    start = [] if chat.start_token is None else [chat.start_token]
    prompts = [start + engine.tokenize(opening) for opening in _OPENINGS]
    if chat.template:
        with contextlib.suppress(TemplateError):
            prompts.append(engine.tokenize(chat.template.render([{"role": "user", "content": _REQUEST}])))
    return [prompt[:longest] or [0] for prompt in prompts]


def _write_decoder_bundle(spec: specs.Decoder, chat: Chat, context: int, path: Path) -> Path:
    """Write a bundle of the decoder alone, with none of the checkpoint's sampling defaults."""
    graphs, states = build(specs.Model(spec), RECIPES["int8"], context, separate_embedder=False)
    extras = Extras(resizable=True, widest_call=spec.widest_call, rotary_switch=spec.rotary_switch(context))
    metadata = Metadata(context, states, chat.start_token, chat.stop_tokens, None, extras)
    parts = [Part(Kind.GRAPH, model.write, {"model_type": name}) for name, model in graphs.items()]
    write_bundle(path, metadata_parts(metadata, chat.tokenizer.serialized()) + parts)
    return path
