"""Drafts with a smaller model that has the same tokenizer."""

from collections.abc import Iterator, Sequence

from edge.decoding.options import Options
from edge.executor import DecoderGraphs, Executor, PrefixCache
from edge.speculative.drafter import Guess, Ids, likeliest


class ModelDrafter:
    """It sees a picture or a clip as its placeholders, and a token beyond its own vocabulary as token 0."""

    def __init__(self, decoder: DecoderGraphs, prefixes: PrefixCache) -> None:
        self._executor = Executor(decoder, prefixes=prefixes)

    def guesses(self, executor: Executor, ids: Ids, options: Options) -> Iterator[Sequence[Guess]]:
        own, size = self._executor, self._executor.decoder.vocabulary
        if len(ids) > own.decoder.context:
            return
        *head, token = (token if token < size else 0 for token in ids)
        own.prefill(head[own.reuse(head) :])
        path: tuple[int, ...] = ()
        while len(own.tokens) < own.decoder.context:
            token, confidence = likeliest(own.decode(token)[: executor.decoder.vocabulary])
            path = (*path, token)
            yield [Guess(path, confidence)]
