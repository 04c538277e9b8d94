"""Which drafters an engine has, and which of them a reply gets."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from edge.bundle import names
from edge.bundle.container import Bundle
from edge.bundle.metadata import read_metadata
from edge.decoding.logits import LogitsSource
from edge.decoding.options import Options
from edge.errors import BackendError, BundleError, UsageError
from edge.executor import DecoderGraphs, EngineConfig, Executor, PrefixCache
from edge.speculative.draft_model import ModelDrafter
from edge.speculative.drafter import Drafter
from edge.speculative.mtp import MtpDrafter
from edge.speculative.mtp_graph import MtpGraph
from edge.speculative.ngram import NgramDrafter
from edge.speculative.policy import AcceptanceStats, CostModel
from edge.speculative.verifier import DrafterEntry, Verifier, fixed_drafts
from edge.text.tokenizer import Tokenizer, load_tokenizer

_LOG = logging.getLogger("edge")
_CURES = {
    "draft": "give a smaller model with --draft-model",
    "mtp": "convert it with a Gemma 4 assistant as --drafter",
    "eagle": "convert it with an EAGLE head as --drafter",
}


class DrafterRegistry:
    """What an engine's sessions share. Each keeps drafters of its own, since some have a cache."""

    def __init__(self, decoder: DecoderGraphs) -> None:
        self._decoder, self._costs = decoder, CostModel()
        # Each takes the session's cache salt. The one to prefer comes last.
        self._makers: dict[str, Callable[[str | None], Drafter]] = {"ngram": lambda _: NgramDrafter()}
        self._records = {name: AcceptanceStats() for name in ("ngram", *_CURES)}
        self._smaller: tuple[DecoderGraphs, PrefixCache] | None = None
        if decoder.has(names.MTP_DRAFTER):
            self._makers["mtp"] = lambda _: MtpDrafter(self._assistant)
        if names.EAGLE_DRAFT in decoder.graph.signatures and decoder.resizable:
            from edge.speculative.eagle import EagleDrafter
            from edge.speculative.eagle_head import EagleHead

            head = EagleHead(decoder)
            self._makers["eagle"] = lambda _: EagleDrafter(head)

    @functools.cached_property
    def _assistant(self) -> MtpGraph:
        return MtpGraph(self._decoder)

    @functools.cached_property
    def _working(self) -> list[str]:
        """A drafter that cannot run fails only the replies that ask for it by name."""
        working = []
        for name, make in self._makers.items():
            try:
                make(None)
            except (BundleError, BackendError) as error:
                _LOG.warning("%s. Replies go on without the %s drafter", error, name)
            else:
                working.append(name)
        return working

    def add_model(self, path: Path, setup: EngineConfig, tokenizer: Tokenizer, prefix_bytes: int) -> None:
        bundle = Bundle(path)
        metadata = read_metadata(bundle)
        decoder = DecoderGraphs(bundle, metadata, replace(setup, context=None))
        prefixes = PrefixCache(prefix_bytes)
        self._smaller = decoder, prefixes
        if metadata.extras.only_task or not decoder.rewinds:
            raise UsageError(f"{path} cannot take back a wrong guess, so it cannot draft: choose another draft model")
        if difference := _difference(tokenizer, load_tokenizer(bundle), self._decoder.vocabulary):
            raise UsageError(f"{path} has another tokenizer ({difference}): choose a draft model of the same family")
        decoder.load()
        self._makers["draft"] = lambda salt: ModelDrafter(decoder, prefixes.salted(salt))

    def release(self) -> None:
        for part in self._smaller or ():
            part.release()

    def close(self) -> None:
        for part in self._smaller or ():
            part.close()

    def feeder(
        self, executor: Executor, options: Options, drafters: dict[str, Drafter], salt: str | None
    ) -> LogitsSource:
        """`drafters` are the session's, and get any that it lacks."""
        if not (chosen := self.chosen(options, executor)):
            return executor
        drafters |= {name: self._makers[name](salt) for name in chosen if name not in drafters}
        optional = options.speculate == "auto" and not fixed_drafts(options)
        sources = [DrafterEntry(drafters[name], self._records[name], optional and name != "ngram") for name in chosen]
        return Verifier(executor, sources, self._costs, options)

    def chosen(self, options: Options, executor: Executor) -> list[str]:
        """Raises if the options ask for a drafter that cannot serve."""
        wanted = "eagle" if options.tree_paths and options.speculate == "auto" else options.speculate
        if wanted == "off":
            return []
        if wanted == "auto":
            if options.guided or not executor.verifies:
                return []
            if fixed_drafts(options):
                return self._working[-1:]
            return self._working if self._decoder.repeatable else []
        if options.tree_paths and wanted != "eagle":
            raise UsageError(f"only eagle drafts a tree, not {wanted}: leave out draft_tree")
        if wanted == "eagle" and names.EAGLE_DRAFT in self._decoder.graph.signatures and not self._decoder.resizable:
            raise UsageError("an EAGLE head runs only on a CPU: choose that backend, or set speculate to auto")
        if wanted not in self._makers:
            raise UsageError(f"this model has no {wanted} drafter: {_CURES[wanted]}, or set speculate to auto")
        if options.guided:
            raise UsageError("a guided reply cannot speculate: set speculate to auto or off")
        if not executor.verifies:
            raise UsageError("this bundle cannot verify drafts on this backend: set speculate to auto or off")
        return [wanted]


def _difference(own: Tokenizer, other: Tokenizer, size: int) -> str | None:
    """Added tokens may differ, as they do between the models of a family."""
    if own.source != other.source:
        added = own.added_tokens.keys() | other.added_tokens.keys()
        for token in range(size):
            ours, theirs = own.spelling(token), other.spelling(token)
            if ours != theirs and token not in added:
                return f"token {token} is {theirs!r}, not {ours!r}"
    return None
