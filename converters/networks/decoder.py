"""The decoder's graph: several signatures over one set of weights.

- `decode` reads one token, and gives its logits.
- `prefill_N` reads a chunk of N tokens, and only fills the cache. A dynamic bundle has a single `prefill`.
- `verify` reads a token and the drafts after it, and gives logits for each.
- `batch` reads one token for each of several sequences, which advance together in one cache: candidates or guidance.
- `ragged` reads a token and any drafts for each of several replies, which keep their own caches. Only a CPU runs it.
  A hybrid, which has recurrent mixers, lacks both, and a mixture of experts lacks `ragged`.
- `tree` verifies a tree of drafts. Only a bundle with an EAGLE head has it.
- `lora_*` are `decode`, one prefill, `batch` and `ragged` again, with inputs for an adapter. They need a `lora_rank`.

edge-lm resizes these to the tokens in use. LiteRT-LM cannot, so it gets `decode`, the prefills and `verify` once more,
with attention that finds the live part of the cache itself, and with rings for the layers that slide. With a
`lora_rank`, that `decode` and those prefills have inputs for an adapter too, under LiteRT-LM's names.

`DecoderBuilder` makes them all, and an `AttentionForm` tells it how they differ.
"""

import itertools
from dataclasses import dataclass, replace

from converters.graph import Signature, TfliteModel, rewrites
from converters.graph.padding import with_padded_int4
from converters.layers import attention
from converters.layers.live_attention import hide_branches
from converters.layers.ring import LAPS_AXIS, LAPS_CHANNELS
from converters.layers.state_guard import guard_states
from converters.networks.decoder_builder import AttentionForm, DecoderBuilder
from converters.networks.decoder_settings import DecoderSettings
from converters.networks.lora import without_unread_factors
from edge.bundle import names
from edge.bundle.placeholder_lengths import is_placeholder
from edge.bundle.states import StateSpec

_VERIFY_WIDTH = 5  # LiteRT-LM drafts one token fewer
_BATCH_ROWS = 2  # on a GPU, which cannot resize it; guidance has two sequences
_RAGGED_SEQUENCES = 8  # more would gain little, and each that is not in use still takes some time
# The sizes that are stored in a signature that is always resized before it runs.
_RESIZED_WIDTH = 2
_RESIZED_LENGTH = 8


_DECODE = AttentionForm(attention.attend, is_padded=False)
_SCAN_DECODE = replace(_DECODE, is_one_token=True)  # a scan is far cheaper for one token, so `verify` takes the rest
_PREFILL = AttentionForm(attention.attend, gives_logits=False)
# With dynamic shapes, LiteRT-LM reads a prompt in one call.
_WHOLE_PROMPT = AttentionForm(attention.attend_by_head, gives_logits=False, groups_mask=False, for_litert_lm=True)
_VERIFY = AttentionForm(attention.attend_unpacked, cross_attend=attention.attend_unpacked)
_BATCH = AttentionForm(attention.attend_batch, batched=True)
_RAGGED = AttentionForm(attention.attend, ragged=True)
_TREE = AttentionForm(attention.attend_tree, branches=True)


@dataclass(frozen=True)
class DecoderGraph(DecoderSettings):
    """Chooses a decoder's signatures, and the sizes that are stored in them."""

    def model(self) -> TfliteModel:
        """Build every signature."""
        if self.dynamic:
            prefills = {names.PREFILL: _RESIZED_WIDTH}
            length = _RESIZED_LENGTH
        else:
            prefills = {f"{names.PREFILL}_{width}": width for width in self._prefill_widths()}
            length = self._placeholder_length()
        has_batch = not (self.memory_rows or self.spec.is_hybrid or self.spec.rotary_switch(self.context))
        has_ragged = has_batch and not self.spec.mixtures  # an expert would get every reply's tokens

        own_prefills = prefills
        if limit := self.spec.widest_call:
            own_prefills = {f"{names.PREFILL}_{min(width, limit)}": min(width, limit) for width in prefills.values()}
        if self.spec.mixtures:  # only a GPU has a use for the narrower prefills, as a CPU resizes the widest
            own_prefills = dict(list(own_prefills.items())[-1:])

        signatures = [self._signature(names.DECODE, _SCAN_DECODE if limit else _DECODE, 1, length)]
        signatures += [self._signature(name, _PREFILL, width, length) for name, width in own_prefills.items()]
        if has_batch:
            signatures.append(self._signature(names.BATCH, _BATCH, _BATCH_ROWS, length))
        if has_ragged:
            signatures.append(self._signature(names.RAGGED, _RAGGED, _RAGGED_SEQUENCES, _RESIZED_LENGTH))
        if self.has_eagle_head:
            signatures.append(self._signature(names.TREE, _TREE, _RESIZED_WIDTH, _RESIZED_LENGTH))
        signatures.append(self._signature(names.VERIFY, _VERIFY, _VERIFY_WIDTH, length))
        if self.lora_rank:
            name, width = list(own_prefills.items())[-1]
            signatures.append(self._signature(names.DECODE, _DECODE, 1, length, lora=True))
            signatures.append(self._signature(name, _PREFILL, width, length, lora=True))
            if has_batch:
                signatures.append(self._signature(names.BATCH, _BATCH, _BATCH_ROWS, length, lora=True))
            if has_ragged:
                signatures.append(self._signature(names.RAGGED, _RAGGED, _RAGGED_SEQUENCES, _RESIZED_LENGTH, lora=True))
        if self.dynamic:
            signatures[0] = self._dynamic_signature(names.DECODE, _DECODE)
            signatures[1] = self._dynamic_signature(names.PREFILL, _PREFILL)
            decode = signatures[0]
            if self.lora_rank or self.spec.is_hybrid:
                decode = self._dynamic_signature(names.DECODE, replace(_DECODE, for_litert_lm=True))
            return TfliteModel(signatures, [decode, self._dynamic_signature(names.PREFILL, _WHOLE_PROMPT)])
        if self.memory_rows:  # LiteRT-LM cannot run it
            return TfliteModel(signatures)
        called = [(names.DECODE, _DECODE, 1), *((name, _PREFILL, width) for name, width in prefills.items())]
        if self.has_assistant:
            called.append((names.VERIFY, _VERIFY, _VERIFY_WIDTH))
        live = self._padded_for_gpu([self._live_signature(name, form, width, length) for name, form, width in called])
        if self.spec.mixtures:  # no GPU runs them, so there is no one to hide their branches from
            return TfliteModel(signatures, live)
        return TfliteModel(signatures, live, hide_branches(live))

    def states(self) -> list[StateSpec]:
        """List the tensors that the decoder carries from call to call in LiteRT-LM."""
        states = []
        for layer, block in enumerate(self.spec.blocks):
            if layer in self.rings:
                length = self.ring_length(self.rings[layer])
                states += [replace(state, reach="local", length=length) for state in block.states(layer)]
            else:
                states += block.states(layer)
        for window in sorted(set(self.rings.values())):
            length = self.ring_length(window) // LAPS_CHANNELS
            states.append(StateSpec(names.ring_laps(window), LAPS_AXIS, holds_keys=False, reach="local", length=length))
        if self.reads_picture_positions:
            states.append(StateSpec(names.POSITION_LAG, None, holds_keys=False, reach="recurrent"))
        if self.spec.is_hybrid:
            recurrent = [state.name for state in states if state.reach == "recurrent"]
            guards = guard_states(recurrent, has_bookmark=self.thoughts is not None)
            states += [StateSpec(name, None, holds_keys=False, reach="recurrent") for name in guards]
        return states

    def _signature(self, name: str, form: AttentionForm, width: int, length: int, lora: bool = False) -> Signature:
        if form.for_litert_lm and self.lora_rank and name != names.VERIFY:  # LiteRT-LM gives `verify` no adapter
            return without_unread_factors(DecoderBuilder(self, form, width, length, self.lora_rank).build(name))
        builder = DecoderBuilder(self, form, width, length, self.lora_rank if lora else None)
        return builder.build(names.ADAPTED + name if lora else name)

    def _dynamic_signature(self, name: str, form: AttentionForm) -> Signature:
        widths = (1, 1) if name == names.DECODE else (_RESIZED_WIDTH, _RESIZED_WIDTH + 1)
        stored = self._signature(name, form, widths[0], _RESIZED_LENGTH)
        larger = self._signature(name, form, widths[1], _RESIZED_LENGTH + 1)
        return rewrites.with_strided_slices(stored).with_dynamic_axes(rewrites.with_strided_slices(larger))

    def _live_signature(self, name: str, form: AttentionForm, width: int, length: int) -> Signature:
        form = replace(form, is_live=True, for_litert_lm=True)
        return rewrites.with_strided_slices(self._signature(name, form, width, length))

    def _padded_for_gpu(self, signatures: list[Signature]) -> list[Signature]:
        """No GPU runs an int8 cache or experts, so such a decoder is spared the padding."""
        return signatures if self.spec.int8_cache or self.spec.mixtures else with_padded_int4(signatures)

    def _placeholder_length(self) -> int:
        """Choose the cache's stored length.

        LiteRT-LM takes a prime length for a placeholder, and lets an app choose any context below it. It rescales every
        dimension that the prime divides, so the prime must divide no other.
        """
        sample = self._signature(names.DECODE, _DECODE, width=1, length=1, lora=bool(self.lora_rank))
        (padded,) = self._padded_for_gpu([sample])
        sizes = {*sample.sizes(), *padded.sizes(), *self.other_sizes}
        if self.spec.is_hybrid:  # a convolution joins its state to the chunk, which makes new sizes at each width
            for width in (_VERIFY_WIDTH, *self._prefill_widths()):
                sizes |= self._signature(names.VERIFY, _VERIFY, width, length=width).sizes()
        primes = filter(is_placeholder, itertools.count(self.context + 1))
        return next(prime for prime in primes if all(size % prime for size in sizes))
