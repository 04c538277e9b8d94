"""A bundle's decoder and its embedders, which all the sessions of an engine share."""

import contextlib
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from edge import cpu
from edge.backends import Graph, allocate
from edge.bundle import names, placeholder_lengths
from edge.bundle.container import Kind
from edge.bundle.metadata import Metadata
from edge.bundle.signatures import FLOATS, TensorInfo
from edge.errors import BundleError, ContextError, UsageError
from edge.executor import chunking, placeholders
from edge.executor.chunking import Chunk
from edge.executor.device_cache import DeviceCache
from edge.executor.embedder import Embedder
from edge.executor.graphs import GraphSet
from edge.executor.kv_cache import KVCache
from edge.executor.masks import MaskRule
from edge.executor.split_cache import SplitCache
from edge.executor.state_kinds import StateKind
from edge.executor.tensor_map import TensorMap
from edge.executor.tokens import Token
from edge.executor.uncached_map import UncachedMap

_EMBEDDERS = {names.EMBEDDINGS: names.EMBEDDER, names.PER_LAYER_EMBEDDINGS: names.PER_LAYER_EMBEDDER}
_DYNAMIC_CONTEXT = 4096


class DecoderGraphs:
    """Knows which signature to call for some tokens, and with how long a cache. It holds no session's state."""

    def __init__(self, graphs: GraphSet, metadata: Metadata) -> None:
        self.graphs = graphs
        self.graph = graphs.open(names.DECODER)
        self._is_our_own = metadata.extras.resizable
        self.resizable = graphs.resizes(self.graph)
        self.on_gpu = self.graph.backend.kind == "gpu"
        self.tensors = TensorMap(self.graph, metadata) if metadata.states else UncachedMap(self.graph, metadata)
        if self.tensors.dynamic and not self.graph.resizes:
            raise self.graph.refusal("has dynamic shapes, which only a CPU runs: choose that backend")
        self.grows = self.resizable or self.tensors.dynamic  # whether the cache and the prefill take any length
        self.context = self._context(metadata)
        if self.tensors.has_cache and not self.grows:
            self._fill_placeholders(metadata)
        tensors = self.tensors  # only now, as `_fill_placeholders` may have replaced them
        if tensors.batch_size > 1 and (tensors.dynamic or (self.on_gpu and self.graph.gpu_needs.in_place)):
            form = "dynamic shapes" if tensors.dynamic else "odml.cache_update"
            raise self.graph.refusal(f"decodes {tensors.batch_size} sequences at once with {form}: export it for one")

        self.capacity = self.context if self.grows else tensors.length
        self.vocabulary_size = tensors.logits.shape[-1]
        self.pad_token = 0  # until the tokenizer has been asked
        self.rotary_switch = metadata.extras.rotary_switch
        if self.rotary_switch and not self.grows and self.capacity > self.rotary_switch:
            self.rotary_switch = 0  # the cache's length chooses the frequencies, so every sequence has the long ones
        self.has_batch = self.can_call(names.BATCH)
        self.samples_on_device = self.on_gpu and tensors.has_cache and tensors.batch_size == 1
        on_cpu = self.graph.backend.kind == "cpu"
        # The Interpreter would copy every cache in and out, so only XNNPACK's own backend gains by `ragged`.
        self.has_ragged = on_cpu and self.resizable and names.RAGGED in self.graph.signatures
        if metadata.extras.quantization == "none" and not cpu.is_x86():
            self.has_ragged = False  # see `repeatable`: one caller's reply would depend on who else is running
        # Once resized, `verify` and `decode` give the same bits, and differ in which processors they suit.
        prefers_verify = self.resizable and tensors.verifiers and on_cpu and not cpu.has_wide_vectors()
        self.step_signature = names.VERIFY if prefers_verify else tensors.decode_name
        self._several_signature = self.step_signature  # gives the logits of several tokens
        self._widest_call = metadata.extras.widest_call if self.resizable else None
        if self._widest_call and tensors.verifiers:  # its `decode` has a cheaper form, for one token only
            self.step_signature = names.DECODE
            self._several_signature = names.VERIFY

        # Under a mask that lets tokens see later ones, no prefix stands by itself.
        self._looks_ahead = any(role in tensors.masks for role in metadata.unmasked)
        self.can_rewind = tensors.can_rewind and not self._looks_ahead
        self.keeps_checkpoints = not (tensors.can_rewind or self._looks_ahead)
        # Another converter's graph may let a call's padding, or a draft that looks like it, into such a state.
        self.takes_back_drafts = self.can_rewind or self._is_our_own
        self.bidirectional_masks = [role for role in metadata.bidirectional_masks if role in tensors.masks]
        self.mask_rules = {role: self._mask_rule(role, metadata) for role in (names.MASK, names.LOCAL_MASK)}

        widths = tensors.prefill_widths
        self._widest_prefill = max(widths, key=widths.__getitem__, default=tensors.decode_name)
        self._by_width = {width: name for name, width in widths.items()} | {1: names.DECODE}
        if self.on_gpu:  # padding costs it little, and each further signature a pause to compile
            self._by_width = {1: names.DECODE, widths.get(self._widest_prefill, 1): self._widest_prefill}

        kinds = tensors.state_kinds.values()
        self._fixed_bytes = sum(kind.nbytes_for(0) for kind in kinds)
        self._bytes_per_token = sum(kind.nbytes_for(1) for kind in kinds) - self._fixed_bytes
        self.embedders = {name: self._open_embedder(name) for name in tensors.embeddings}

    @property
    def repeatable(self) -> bool:
        """Whether a token's logits have the same bits in a call of any width, so that drafts cannot change a reply.

        On Arm, XNNPACK's kernels for one token add in another order than those for several. So may a recurrent layer.
        """
        on_x86_cpu = self.graph.backend.kind == "cpu" and cpu.is_x86()
        return on_x86_cpu and self.can_rewind and chunking.keeps_sums(self.graphs.config.cache_increment)

    def can_call(self, name: str) -> bool:
        """Whether one of edge-lm's own signatures is there, and can be resized to the cache or else has its length."""
        signature = self.graph.signatures.get(name)
        if signature is None or not self._is_our_own:
            return False
        return self.resizable or signature.inputs[names.MASK].shape[-1] == self.capacity

    def _context(self, metadata: Metadata) -> int:
        """The token limit that the engine asked for, or else the bundle's usual one."""
        wanted = self.graphs.config.context
        length = self.tensors.length
        if self.tensors.dynamic:
            usual = metadata.context or _DYNAMIC_CONTEXT
            # Our own graphs leave out what only a longer context would need.
            limit = usual if metadata.extras.resizable else max(usual, wanted or 0)
        else:
            limit = min(length, metadata.context or length)
            is_placeholder = self.tensors.has_cache and limit == length and placeholder_lengths.is_placeholder(length)
            usual = placeholder_lengths.rounded(length) if is_placeholder else limit
            if not self.resizable:  # a longer cache would give a short chat the rotary frequencies of a long one
                usual = min(usual, metadata.extras.rotary_switch or usual)
        if wanted is not None and wanted > limit:
            advice = f"ask for less, or convert it again with --context {wanted}"
            path = self.graphs.bundle.path
            raise ContextError(f"{path} holds {limit:,} tokens, not {wanted:,}: {advice}", wanted, limit)
        return wanted or usual

    def _fill_placeholders(self, metadata: Metadata) -> None:
        """Patch the real lengths into a graph that stores primes in their place, and open it again."""
        lengths = self._real_lengths()
        if not lengths:
            return
        bundle = self.graphs.bundle
        self.graphs.discard(names.DECODER)
        placeholders.fill_in(bundle, bundle.require(Kind.GRAPH, names.DECODER), lengths)
        stored_length = self.tensors.length
        if stored_length in lengths and (drafter := bundle.find(Kind.GRAPH, names.MTP_DRAFTER)):
            with contextlib.suppress(BundleError):  # it is refused when it is wanted
                placeholders.fill_in(bundle, drafter, {stored_length: lengths[stored_length]})
        self.graph = self.graphs.open(names.DECODER)
        self.tensors = TensorMap(self.graph, metadata)

    def _real_lengths(self) -> dict[int, int]:
        """For each placeholder. The cache is cut down to the context, but must still hold the widest prefill."""
        tensors = self.tensors
        widths = tensors.prefill_widths.values()
        lengths = {}
        # A ring or a recurrent state brings sums of the width into the graph, which no scaling keeps.
        if tensors.can_rewind and not tensors.rings:
            for width in filter(placeholder_lengths.is_placeholder, widths):
                lengths[width] = min(placeholder_lengths.rounded(width), self.context)
        if placeholder_lengths.is_placeholder(tensors.length):
            lengths[tensors.length] = max([self.context, *(lengths.get(width, width) for width in widths)])
        if placeholder_lengths.is_placeholder(tensors.batch_size):
            lengths[tensors.batch_size] = 1
        return lengths

    def _mask_rule(self, role: str, metadata: Metadata) -> MaskRule:
        local = role == names.LOCAL_MASK
        return MaskRule(
            window=metadata.sliding_window if local else None,
            pictures=role in metadata.bidirectional_masks,
            everything=role in metadata.unmasked,
            rings=self.tensors.rings if local else (),
            half=self.on_gpu,
        )

    def _open_embedder(self, name: str) -> Embedder:
        graph = self.graphs.open(_EMBEDDERS[name])
        embedder = Embedder(graph, self.graphs.resizes(graph))
        self.check_rows(graph, embedder.rows, name)
        return embedder

    def check_rows(self, source: Graph, rows: TensorInfo, name: str) -> None:
        """Refuse a graph whose `rows` cannot fill the decoder's input `name`."""
        if name not in self.tensors.embeddings:
            raise source.refusal("gives embeddings, but the decoder takes only token ids")
        wanted = self.graph.signatures[self.tensors.decode_name].inputs[name]
        if rows.shape[2:] != wanted.shape[2:] or rows.dtype not in FLOATS or wanted.dtype not in FLOATS:
            found = f"{rows.dtype}{list(rows.shape[2:])}"
            needed = f"{wanted.dtype}{list(wanted.shape[2:])}"
            raise source.refusal(f"gives rows of {found}, but the decoder's {name} are {needed}")

    def load(self) -> None:
        """Compile what every reply needs. Any other signature waits for its first use."""
        self.graph.load({self.step_signature, self._widest_prefill})

    def new_cache(self) -> KVCache:
        """For one sequence. Where `decode` takes a fixed batch, that is the first of them."""
        tensors = self.tensors
        cache = self.new_cache_of(tensors.state_kinds, self.capacity, tensors.batch_size)
        if tensors.prefills_one:
            return SplitCache(self.graph, self.new_cache_of(tensors.state_kinds, self.capacity), cache)
        return cache

    def new_cache_of(self, kinds: Mapping[str, StateKind], capacity: int, rows: int = 1) -> KVCache:
        """For those tensors of `rows` sequences, in the memory of the decoder's backend."""
        cache_type = DeviceCache if self.on_gpu and self.tensors.has_cache else KVCache
        return cache_type(self.graph, kinds, capacity, rows)

    def new_activations(self) -> NDArray[np.float32] | None:
        """Room for each token's hidden state, if the bundle has a drafter that reads them."""
        has_drafter = self.graphs.has(names.MTP_DRAFTER) or names.EAGLE_DRAFT in self.graph.signatures
        output = self.graph.signatures[self.tensors.decode_name].outputs.get(names.ACTIVATIONS)
        if not has_drafter or output is None:
            return None
        return allocate((self.capacity, output.shape[-1]), "float32", large=True)

    def widest_verify(self, position: int) -> int:
        """The most tokens in a call that verifies from there. All must lie on one side of the rotary switch."""
        if not self.resizable:
            return max((width for width in self.tensors.verifiers if position + width <= self.capacity), default=1)
        end = min(self.context, position + (self._widest_call or self.context))
        if self.rotary_switch and position < self.rotary_switch:
            end = min(end, self.rotary_switch)
        return end - position

    def verifier(self, count: int, *, branches: bool) -> tuple[str, int]:
        """The signature that verifies `count` tokens, and its width."""
        if self.resizable:
            return (names.TREE if branches else self.logits_signature(count)), count
        width = min(width for width in self.tensors.verifiers if width >= count)
        return self.tensors.verifiers[width], width

    def logits_signature(self, width: int) -> str:
        return self.step_signature if width == 1 else self._several_signature

    def prefill_signature(self, width: int) -> str:
        if not self.tensors.has_cache or (width == 1 and not self.resizable):
            return self.step_signature
        return self._widest_prefill if self.grows else self._by_width[width]

    def chunks(self, position: int, count: int, whole: Collection[range], *, logits: bool) -> list[Chunk]:
        """Calls for `count` tokens. Each range of `whole` goes in one."""
        chunk_size = min(filter(None, (self.graphs.config.chunk_size, self._widest_call)), default=None)
        if not self.tensors.has_cache:  # a call reads all the tokens anyway
            one_by_one = logits and self.tensors.gives_last_logits_only
            return [Chunk(1, 1)] * count if one_by_one or not count else [Chunk(count, count)]
        if not self.resizable:
            for span in whole:
                self._require_a_call(position + span.start, len(span), logits=logits)
        if not self.resizable and (logits or not self.tensors.prefill_widths):
            return [Chunk(1, 1)] * count
        if self._looks_ahead and not (logits or whole):
            return self._litert_lm_chunks(position, count)
        if self.grows and not (self.can_rewind or self.embedders):
            return chunking.cut_around(count, whole, chunk_size)
        if self.grows:
            return chunking.keeping_whole(chunking.even_chunks(count, chunk_size), whole)
        return chunking.aligned_chunks(count, self._by_width, self.capacity - position, whole, chunk_size)

    def _require_a_call(self, position: int, rows: int, *, logits: bool) -> None:
        """Refuse a picture that no call holds. If it were cut, its first rows would not see the rest."""
        if logits and rows > 1:
            raise UsageError("this graph gives logits one by one, but a picture's rows see each other: prefill it")
        if self.grows:
            return
        width = min((width for width in self._by_width if width >= rows), default=None)
        if width is None:
            widest = max(self._by_width)
            problem = f"prefills at most {widest:,} tokens at once, but a picture's {rows:,} see each other"
            raise self.graph.refusal(f"{problem}: convert it with `edge convert`, or export a wider prefill")
        if (needed := position + width) > self.capacity:
            problem = f"a picture's prefill takes {width:,} tokens, but {self.capacity - position:,} are left"
            raise ContextError(f"{problem}: start a new chat, or use a larger context", needed, self.capacity)

    def _litert_lm_chunks(self, position: int, count: int) -> list[Chunk]:
        """The chunks that LiteRT-LM would cut, for a mask in which a chunk's end decides what each token sees."""
        widest = self.graphs.config.chunk_size or self.capacity
        if self.grows:
            chunks = chunking.greedy_chunks(count, [widest], count + widest, opening=not position)
            return [Chunk(tokens, tokens) for tokens, _ in chunks]
        widths = [width for width in self._by_width if 1 < width <= widest]
        return chunking.greedy_chunks(count, widths, self.capacity - position, opening=not position)

    def mistaken_for_padding(self, tokens: Sequence[Token]) -> list[range]:
        """The tokens that a prefill would leave out of a ring or a recurrent state. Each needs a call of its own."""
        if self.tensors.can_rewind or self.embedders or self._is_our_own:  # those go by the positions
            return []
        return [range(index, index + 1) for index, token in enumerate(tokens) if token == self.pad_token]

    def mask_columns(self, stored: Sequence[int], rule: MaskRule, width: int, cache_length: int) -> int:
        """The length of a mask that the graph stores in the shape `stored`."""
        if not self.grows:
            return stored[-1]
        if rule.rings and not self.tensors.can_rewind:
            return stored[-1] if stored[-1] in rule.rings else stored[-1] - stored[-2] + width
        return cache_length

    def cache_bytes(self, tokens: int) -> int:
        """The memory that a sequence of that length adds. A cache that does not grow was allocated whole."""
        if not self.grows:
            return 0
        length = self.cache_length(tokens, long_rope=False)
        return self._fixed_bytes + length * self._bytes_per_token

    def uses_long_rope(self, tokens: int) -> bool:
        """Whether a sequence of that length is past the point at which the model changes its rotary frequencies."""
        return self.rotary_switch is not None and tokens > self.rotary_switch

    def cache_length(self, tokens: int, *, long_rope: bool) -> int:
        """How long a cache to use for that many tokens.

        The graph chooses its rotary frequencies by this length, so it must lie on the sequence's side of the switch.
        """
        if not self.grows:
            return self.capacity
        if self.tensors.gives_last_logits_only:
            return tokens
        step = self.graphs.config.cache_increment
        if self.rotary_switch and long_rope:
            return chunking.cache_length(max(tokens, self.rotary_switch + 1), self.capacity, step)
        return chunking.cache_length(tokens, min(self.capacity, self.rotary_switch or self.capacity), step)
