"""Drafts with the bundle's own drafter, which goes on from the hidden state of the last token in the cache."""

from collections.abc import Iterator, Sequence

from edge.decoding.options import Options
from edge.executor import Executor
from edge.speculative.drafter import Guess, Ids, Path, likeliest
from edge.speculative.mtp_graph import MtpGraph, MtpStep


class MtpDrafter:
    def __init__(self, assistant: MtpGraph) -> None:
        self._assistant = assistant
        self._step: MtpStep | None = None

    def guesses(self, executor: Executor, ids: Ids, options: Options) -> Iterator[Sequence[Guess]]:
        if not (self._step and self._step.reads(executor.cache)):
            self._step = MtpStep(self._assistant, executor.cache)
        step, token, hidden = self._step, ids[-1], executor.activations[-1]
        step.aim(len(executor.tokens) - 1)
        path: Path = ()
        while True:
            logits, hidden = step.run(token, hidden)
            token, confidence = likeliest(logits)
            path = (*path, token)
            yield [Guess(path, confidence)]
