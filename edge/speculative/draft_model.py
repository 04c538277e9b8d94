"""Drafts with a smaller model that has the same tokenizer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from edge.bundle.container import Bundle
from edge.bundle.metadata import read_metadata
from edge.bundle.tokenizing import unmarked
from edge.decoding.options import Options
from edge.errors import UsageError
from edge.executor import DecoderGraphs, EngineConfig, Executor, GraphSet, PrefixCache
from edge.speculative.drafter import DraftPath, Guess, Ids, likeliest
from edge.text.loading import load_tokenizer
from edge.text.tokenizer import Tokenizer

_PREFIX_CACHE_DIVISOR = 4  # it gets that part of the engine's budget again


class DraftModel:
    """The smaller model's graphs and prefix cache, which all sessions share.

    Raises UsageError unless it can draft for a model with that `tokenizer` and that many logits.
    """

    def __init__(self, path: Path, config: EngineConfig, tokenizer: Tokenizer, vocabulary_size: int) -> None:
        bundle = Bundle(path)
        metadata = read_metadata(bundle)
        self._graphs = GraphSet(bundle, replace(config, context=None), resizable=metadata.extras.resizable)
        self.decoder = DecoderGraphs(self._graphs, metadata)
        self.prefix_cache = PrefixCache(config.prefix_cache_bytes // _PREFIX_CACHE_DIVISOR)
        if "completion" not in metadata.tasks or not self.decoder.takes_back_drafts:
            raise UsageError(f"{path} cannot take back a wrong guess, so it cannot draft: choose another draft model")
        if difference := _difference(tokenizer, load_tokenizer(bundle), vocabulary_size):
            raise UsageError(f"{path} has another tokenizer ({difference}): choose a draft model of the same family")
        self.decoder.load()

    def reconfigure(self, config: EngineConfig) -> None:
        self._graphs.reconfigure(replace(config, context=None))
        self.prefix_cache.resize(config.prefix_cache_bytes // _PREFIX_CACHE_DIVISOR)

    def release(self) -> None:
        self._graphs.release()
        self.prefix_cache.release()

    def close(self) -> None:
        self._graphs.close()
        self.prefix_cache.close()


class ModelDrafter:
    """Decodes greedily with the smaller model.

    That model sees a picture or a clip as its placeholders, and a token beyond its own vocabulary as token 0.
    """

    def __init__(self, model: DraftModel, cache_salt: str | None) -> None:
        self._executor = Executor(model.decoder, prefix_cache=model.prefix_cache.salted(cache_salt))

    def guesses(self, executor: Executor, ids: Ids, options: Options) -> Iterator[Sequence[Guess]]:
        own = self._executor
        if len(ids) > own.decoder.context:
            return
        *head, token = (token if token < own.decoder.vocabulary_size else 0 for token in ids)
        own.advance_to(head)
        path: DraftPath = ()
        while len(own.tokens) < own.decoder.context:
            logits = own.decode(token)
            token, confidence = likeliest(logits[: executor.decoder.vocabulary_size])
            path = (*path, token)
            yield [Guess(path, confidence)]


def _difference(own: Tokenizer, other: Tokenizer, size: int) -> str | None:
    """The first token that the two spell differently. Added ones may differ, as they do within a family of models."""
    if own.source == other.source:
        return None
    added = own.added_tokens.keys() | other.added_tokens.keys()
    for token in range(size):
        ours = own.spelling(token)
        theirs = other.spelling(token)
        if unmarked(ours or "") != unmarked(theirs or "") and token not in added:
            return f"token {token} is {theirs!r}, not {ours!r}"
    return None
