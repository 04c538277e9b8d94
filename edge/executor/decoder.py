"""A bundle's decoder graphs, which all sessions of an engine share."""

import contextlib
import threading
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from edge.backends import Graph, allocate
from edge.backends.choice import has_wide_vectors
from edge.bundle import names
from edge.bundle.container import Bundle, Kind
from edge.bundle.metadata import Metadata
from edge.bundle.signatures import FLOATS, TensorInfo
from edge.errors import BundleError, ContextError, UsageError
from edge.executor import chunking, placeholders
from edge.executor.config import EngineConfig
from edge.executor.device_cache import new_cache
from edge.executor.embedder import Embedder
from edge.executor.kv_cache import KVCache
from edge.executor.masks import MaskRule
from edge.executor.support import require_support
from edge.executor.tensor_map import TensorMap
from edge.executor.tokens import Token

_EMBEDDERS = {names.EMBEDDINGS: names.EMBEDDER, names.PER_LAYER_EMBEDDINGS: names.PER_LAYER_EMBEDDER}
_DYNAMIC_CONTEXT = 4096


class DecoderGraphs:
    """Knows the graphs' signatures and tensors. It holds no session's state."""

    def __init__(self, bundle: Bundle, metadata: Metadata, setup: EngineConfig) -> None:
        self._bundle, self._setup, self._chunk_size, context = bundle, setup, setup.chunk_size, setup.context
        self._any_size = metadata.extras.resizable
        self._graphs: dict[str, Graph] = {}
        self._closed = False
        self._lock = threading.Lock()
        self.graph = self.open(names.DECODER)
        self.resizable = self.resizes(self.graph)
        self.roles = TensorMap(self.graph, metadata)
        if self.roles.dynamic and not self.graph.resizes:
            raise self.graph.refusal("has dynamic shapes, which only a CPU runs: choose that backend")
        self._grows = self.resizable or self.roles.dynamic  # whether the cache and the prefill take any length
        self.context = self._context(metadata, context)
        if not self._grows:
            self._fill_placeholders(metadata)
        roles = self.roles
        if roles.logits.shape[0] != 1:
            raise self.graph.refusal(f"decodes {roles.logits.shape[0]} sequences at once: export it for one")
        self._capacity = self.context if self._grows else roles.length
        self._switch = metadata.extras.rotary_switch if self.resizable else None
        self.batches = self.resizable and names.BATCH in self.graph.signatures
        # Whether a token's logits have the same bits in a call of any width, so that drafts cannot change a reply.
        self.repeatable = self.graph.backend.kind == "cpu" and chunking.keeps_sums(setup.cache_increment)
        # Once resized, `verify` and `decode` give the same bits, and differ in which processors they suit.
        swaps = self.resizable and roles.verifiers and self.graph.backend.kind == "cpu" and not has_wide_vectors()
        self._stepper = names.VERIFY if swaps else names.DECODE
        self._inputs = self.graph.signatures[names.DECODE].inputs
        self.vocabulary = roles.logits.shape[-1]
        self._layouts = roles.layouts()
        self._looks_ahead = any(role in roles.masks for role in metadata.unmasked)  # so no prefix stands by itself
        self.states, self.rewinds = self._layouts.keys(), roles.rewinds and not self._looks_ahead
        self.pad_token = 0  # until the tokenizer has been asked
        self.bidirectional_masks = [role for role in metadata.bidirectional_masks if role in roles.masks]
        self.rules = {role: self._rule(role, metadata) for role in (names.MASK, names.LOCAL_MASK)}
        self.masks = {name: self.rules[role] for role, name in roles.masks.items()}

        self._by_width = {width: name for name, width in roles.widths.items()} | {1: names.DECODE}
        self._widest = max(roles.widths, key=roles.widths.__getitem__, default=names.DECODE)
        if self.graph.backend.kind == "gpu":  # padding costs it little, and each further signature a pause to compile
            self._by_width = {1: names.DECODE, roles.widths.get(self._widest, 1): self._widest}

        self.embedders: dict[str, Embedder] = {}
        for name in roles.embeddings:
            graph = self.open(_EMBEDDERS[name])
            self.embedders[name] = Embedder(graph, self.resizes(graph))
            self.check_rows(graph, self.embedders[name].rows, name)

    def _context(self, metadata: Metadata, wanted: int | None) -> int:
        length = self.roles.length
        if self.roles.dynamic:  # our own graphs leave out what only a longer context would need
            usual = metadata.context or _DYNAMIC_CONTEXT
            limit = usual if self._any_size else max(usual, wanted or 0)
        else:
            limit = min(length, metadata.context or length)
            usual = placeholders.rounded(length) if limit == length and placeholders.is_placeholder(length) else limit
        if wanted is not None and wanted > limit:
            advice = f"ask for less, or convert it again with --context {wanted}"
            path = self._bundle.path
            raise ContextError(f"{path} holds {limit:,} tokens, not {wanted:,}: {advice}", wanted, limit)
        return wanted or usual

    def _fill_placeholders(self, metadata: Metadata) -> None:
        """Cut a cache of prime length down to the context. It must still hold the widest prefill."""
        roles = self.roles
        # A ring or a recurrent state brings sums of the width into the graph, which no scaling keeps.
        widths = [] if roles.rings or not roles.rewinds else filter(placeholders.is_placeholder, roles.widths.values())
        lengths = {width: min(placeholders.rounded(width), self.context) for width in widths}
        if placeholders.is_placeholder(roles.length):
            lengths[roles.length] = max([self.context, *(lengths.get(width, width) for width in roles.widths.values())])
        if placeholders.is_placeholder(rows := roles.logits.shape[0]):
            lengths[rows] = 1
        if lengths:
            self._graphs.pop(names.DECODER).close()
            placeholders.fill_in(self._bundle, self._bundle.require(Kind.GRAPH, names.DECODER), lengths)
            if roles.length in lengths and (drafter := self._bundle.find(Kind.GRAPH, names.MTP_DRAFTER)):
                with contextlib.suppress(BundleError):  # it is refused when it is wanted
                    placeholders.fill_in(self._bundle, drafter, {roles.length: lengths[roles.length]})
            self.graph = self.open(names.DECODER)
            self.roles = TensorMap(self.graph, metadata)

    def _rule(self, role: str, metadata: Metadata) -> MaskRule:
        local = role == names.LOCAL_MASK
        return MaskRule(
            window=metadata.sliding_window if local else None,
            pictures=role in metadata.bidirectional_masks,
            everything=role in metadata.unmasked,
            rings=self.roles.rings if local else (),
            half=self.graph.backend.kind == "gpu",
        )

    def has(self, section: str) -> bool:
        return self._bundle.find(Kind.GRAPH, section) is not None

    def resizes(self, graph: Graph) -> bool:
        """Whether a graph of this bundle takes any number of tokens, patches or frames."""
        return self._any_size and graph.resizes

    def open(self, section: str) -> Graph:
        """Any graph of the bundle. It is compiled on its first run, and closed with the decoder."""
        with self._lock:
            if self._closed:
                raise UsageError("the engine is closed")
            if section not in self._graphs:
                backend = self._setup.backend_for(section)
                require_support(self._bundle, section, backend.kind)
                self._graphs[section] = Graph(self._bundle, section, backend)
            return self._graphs[section]

    def check_rows(self, source: Graph, rows: TensorInfo, name: str) -> None:
        """Refuse a graph whose `rows` cannot fill the decoder's input `name`."""
        wanted = self._inputs[name] if name in self.roles.embeddings else None
        if wanted is None:
            raise source.refusal("gives embeddings, but the decoder takes only token ids")
        if rows.shape[2:] != wanted.shape[2:] or rows.dtype not in FLOATS or wanted.dtype not in FLOATS:
            found, needed = (f"{info.dtype}{list(info.shape[2:])}" for info in (rows, wanted))
            raise source.refusal(f"gives rows of {found}, but the decoder's {name} are {needed}")

    def load(self) -> None:
        """Compile what every reply needs. Any other signature waits for its first use."""
        self.graph.load({self._stepper, self._widest})

    def release(self) -> None:
        for graph in list(self._graphs.values()):
            graph.release()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for graph in self._graphs.values():
            graph.close()

    def new_cache(self, rows: int = 1) -> KVCache:
        """With several rows, for the batched signature."""
        layouts = {
            name: layout._replace(shape=(rows * layout.shape[0], *layout.shape[1:]))
            for name, layout in self._layouts.items()
        }
        return new_cache(self.graph, layouts, self._capacity)

    def new_activations(self) -> NDArray[np.float32] | None:
        drafts = self.has(names.MTP_DRAFTER) or names.EAGLE_DRAFT in self.graph.signatures
        given = self.graph.signatures[names.DECODE].outputs.get(names.ACTIVATIONS) if drafts else None
        return given and allocate((self._capacity, given.shape[-1]), "float32", large=True)

    def widest_verify(self, position: int) -> int:
        """The most tokens in a call that verifies from there. All must lie on one side of the rotary switch."""
        if self.resizable:
            return (
                min(self.context, self._switch if self._switch and position < self._switch else self.context) - position
            )
        return max((width for width in self.roles.verifiers if position + width <= self._capacity), default=1)

    def verifier(self, count: int, *, branches: bool) -> tuple[str, int]:
        """The signature and its width."""
        if self.resizable:
            return names.TREE if branches else self._stepper, count
        width = min(width for width in self.roles.verifiers if width >= count)
        return self.roles.verifiers[width], width

    def chunks(self, position: int, count: int, whole: Collection[range], *, logits: bool) -> list[chunking.Chunk]:
        """Calls for `count` tokens. Each range of `whole` goes in one, unless no fixed width holds it."""
        if not self.resizable and (logits or not self.roles.widths):
            if logits and any(len(span) > 1 for span in whole):
                raise UsageError("this graph gives logits one by one, but a picture's rows see each other: prefill it")
            return [chunking.Chunk(1, 1)] * count
        if self._looks_ahead and not (logits or whole):
            return self._official_chunks(position, count)
        if self._grows and not (self.rewinds or self.embedders):
            return chunking.cut_around(count, whole, self._chunk_size)
        if self._grows:
            return chunking.keeping_whole(chunking.even_chunks(count, self._chunk_size), whole)
        return chunking.aligned_chunks(count, self._by_width, self._capacity - position, whole, self._chunk_size)

    def _official_chunks(self, position: int, count: int) -> list[chunking.Chunk]:
        """LiteRT-LM's own, for a mask in which a chunk's end decides what each token sees."""
        widest = self._chunk_size or self._capacity
        if self._grows:
            chunks = chunking.greedy_chunks(count, [widest], count + widest, opening=not position)
            return [chunking.Chunk(tokens, tokens) for tokens, _ in chunks]
        widths = [width for width in self._by_width if 1 < width <= widest]
        return chunking.greedy_chunks(count, widths, self._capacity - position, opening=not position)

    def loners(self, tokens: Sequence[Token]) -> list[range]:
        """The tokens that a prefill would take for padding, and that therefore go through `decode`."""
        if self.roles.rewinds or self.embedders:
            return []
        return [range(index, index + 1) for index, token in enumerate(tokens) if token == self.pad_token]

    def columns(self, stored: Sequence[int], rule: MaskRule, width: int, window: int) -> int:
        """The length of a mask that the graph stores in that shape."""
        if not self._grows:
            return stored[-1]
        if rule.rings and not self.roles.rewinds:
            return stored[-1] if stored[-1] in rule.rings else stored[-1] - stored[-2] + width
        return window

    def is_long(self, tokens: int) -> bool:
        """Whether a sequence of that length is past the point at which the model changes its rotary frequencies."""
        return self._switch is not None and tokens > self._switch

    def window(self, tokens: int, *, long: bool) -> int:
        """The graph chooses its frequencies by the window, which must therefore lie on the sequence's side."""
        if not self._grows:
            return self._capacity
        step = self._setup.cache_increment
        if self._switch and long:
            return chunking.window(max(tokens, self._switch + 1), self._capacity, step)
        return chunking.window(tokens, min(self._capacity, self._switch or self._capacity), step)

    def signature(self, width: int, *, logits: bool) -> str:
        if logits or (width == 1 and not self.resizable):
            return self._stepper
        return self._widest if self._grows else self._by_width[width]
