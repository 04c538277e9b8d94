"""Builds one signature of a decoder: its inputs, its layers and its outputs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from converters import specs
from converters.graph import DType, Signature, Tensor, ops, placeholder
from converters.layers import attention, fp16, media_marks, picture_positions
from converters.layers.activations import soft_cap
from converters.layers.block import per_layer_blend, transformer_block
from converters.layers.kv_cache import KeysValues, cache_inputs, split_sequences, write_cache, write_indices
from converters.layers.linear import float_product
from converters.layers.live_attention import LiveAttention
from converters.layers.masks import group_mask, layer_mask
from converters.layers.mixers import recurrent_mixer
from converters.layers.norm import normalize
from converters.layers.ragged import RaggedAttention
from converters.layers.recurrent import Chunk
from converters.layers.refusal import end_reply_if_lost
from converters.layers.ring import LAPS_CHANNELS, Ring
from converters.layers.rotary import Angles, picture_angles, tabled_angles
from converters.layers.segments import Segments
from converters.layers.state_guard import Recur, StateGuard
from converters.networks.decoder_settings import DecoderSettings
from converters.networks.embedder import embed
from converters.networks.inputs import SignatureInputs
from converters.networks.lora import LiteRtLmLoraInputs, LoraInputs
from converters.networks.repairs import Embeddings, repair_embeddings
from converters.networks.stray_ends import replace_stray_end
from converters.networks.thought_marks import find_marks, with_media
from edge.bundle import names


@dataclass(frozen=True)
class AttentionForm:
    """How one kind of signature attends, and what it gives."""

    attend: Callable[..., Tensor]
    cross_attend: Callable[..., Tensor] = attention.attend
    gives_logits: bool = True  # if not, the signature ends with the last write to the cache
    is_padded: bool = True  # a runtime that cannot resize it may give it fewer tokens than it takes
    is_one_token: bool = False  # not even edge-lm gives it more
    batched: bool = False  # each token belongs to a sequence of its own
    ragged: bool = False  # `RaggedAttention` takes the place of `attend`, with a sequence for each stored token
    branches: bool = False  # the tokens are a tree, and `attend` also takes its `Branching`
    groups_mask: bool = True  # `attend` takes the mask's rows once for each query head of a group
    is_live: bool = False  # `LiveAttention` takes the place of `attend`
    for_litert_lm: bool = False  # only LiteRT-LM calls it, so any inputs for an adapter have its names


class DecoderBuilder:
    """Builds one signature, for `width` tokens and a cache of `length`."""

    def __init__(
        self, settings: DecoderSettings, form: AttentionForm, width: int, length: int, lora_rank: int | None
    ) -> None:
        self._settings = settings
        self._spec = settings.spec
        self._pool = settings.pool if form.for_litert_lm else settings.pool.for_resizing()
        self._form = form
        self._width = width
        self._length = length
        self._sequences = width if form.batched else 1
        self._inputs = SignatureInputs()
        self._outputs: dict[str, Tensor] = {}
        self._caches: dict[int, KeysValues] = {}  # by layer, with this call's tokens written
        self._position_channels: Tensor | None = None  # with M-RoPE, the last channels of the embeddings
        self._media: media_marks.MediaRows | None = None  # if the embeddings come with marks

        self._positions = self._inputs.declare(names.POSITIONS, [width], DType.INT32)
        self._slots = self._inputs.declare(names.SLOT, [1], DType.INT32) if form.batched else self._positions
        self._write_indices = write_indices(self._slots)
        self._mask = placeholder([self._sequences, 1, width // self._sequences, length])
        self._ragged: RaggedAttention | None = None
        if form.ragged:
            self._pool = self._pool.with_rows_apart()
            self._ragged = RaggedAttention(self._inputs.declare, self._positions, length, settings.context)
        else:
            self._inputs[names.MASK] = self._mask
        if lora_rank and form.for_litert_lm:
            self._pool = self._pool.with_lora(LiteRtLmLoraInputs(lora_rank, self._inputs).adapt)
        elif lora_rank:
            self._pool = self._pool.with_lora(LoraInputs(lora_rank, self._inputs, rows_apart=form.ragged).adapt)
        self._local_mask = self._mask
        if self._spec.bidirectional_images == "sliding" and not (form.batched or form.ragged):
            self._local_mask = self._inputs.declare(names.LOCAL_MASK, self._mask.shape)
        # Cached keys keep the frequencies that they were written with, so the cache's length chooses among them.
        switch = self._spec.rotary_switch(settings.context)
        self._is_long = fp16.longer_than(self._mask, self._positions, switch) if switch else None

        self._ring_windows = settings.rings if form.is_live else {}
        self._rings = {window: self._make_ring(window) for window in sorted(set(self._ring_windows.values()))}

        self._chunk = self._make_chunk() if self._spec.is_hybrid else Chunk()
        self._guard: StateGuard | None = None  # made with the embeddings, which it reads

        # Layers that are alike share these, and the first to need one makes it.
        self._angles = functools.cache(self._make_angles)
        self._live_attention = functools.cache(self._make_live_attention)
        self._masks = functools.cache(self._make_mask)
        self._branching = functools.cache(self._make_branching)

    def build(self, name: str) -> Signature:
        spec = self._spec
        pool = self._pool
        x, per_layer_rows = self._embeddings()
        if spec.is_hybrid and self._form.for_litert_lm:
            self._guard = self._make_guard(x)
        if spec.positions:
            x = ops.add(x, ops.lookup(pool.exact(spec.positions), self._positions))
        per_layer_inputs = self._per_layer_inputs(x, per_layer_rows) if per_layer_rows else None
        hidden_states = []
        for layer, block in enumerate(spec.blocks):
            hidden_states.append(x)
            mix = functools.partial(self._mix, layer)
            cross_attend = functools.partial(self._attend_to_encoder, layer)
            per_layer_input = per_layer_inputs[layer] if per_layer_inputs else None
            x = transformer_block(pool, block, x, mix, cross_attend, per_layer_input)
        x = normalize(pool, spec.norm, x)
        if spec.before_head:
            x = float_product(pool, spec.before_head, x)
        hidden_states.append(x)

        if self._form.gives_logits:
            logits = ops.fully_connected(x, pool.table(spec.head))
            logits = soft_cap(logits, spec.logit_cap)
            for ring in self._rings.values():
                assert self._settings.turn_ends
                logits = end_reply_if_lost(ring.is_lost, logits, self._settings.turn_ends.reply)
            if self._guard and self._settings.turn_ends:
                logits = end_reply_if_lost(self._guard.is_lost, logits, self._settings.turn_ends.reply)
            self._outputs[names.LOGITS] = logits
        feeds_drafter = not self._form.batched and (self._form.gives_logits or self._settings.has_eagle_head)
        if self._settings.taps and feeds_drafter:
            self._outputs[names.ACTIVATIONS] = ops.concat([hidden_states[layer] for layer in self._settings.taps], 2)
        if self._guard:
            self._outputs.update(self._guard.outputs)
        if self._ragged:
            self._outputs.update(self._ragged.outputs)
        return Signature(name, self._inputs, self._outputs, names_tensors=not self._ragged)

    def _embeddings(self) -> Embeddings:
        spec = self._spec
        settings = self._settings
        if not settings.takes_embeddings:
            tokens = self._inputs.declare(names.TOKENS, [1, self._width], DType.INT32)
            if settings.turn_ends and self._form.for_litert_lm and not self._form.gives_logits:
                tokens = replace_stray_end(
                    tokens, self._positions, settings.turn_ends.strays, is_dynamic=settings.dynamic
                )
            return Embeddings(embed(self._pool, spec.embedding, tokens), None)
        rows = self._embedding_rows()
        per_layer = None
        if spec.per_layer:
            shape = [1, self._width, len(spec.blocks), spec.per_layer.width]
            per_layer = self._inputs.declare(names.PER_LAYER_EMBEDDINGS, shape)
        given = Embeddings(rows, per_layer)
        if self._form.gives_logits:  # text always follows an end token, so only a prefill reads one
            return given
        return repair_embeddings(self._pool, spec, given, settings.turn_ends, settings.end_tokens, self._media)

    def _embedding_rows(self) -> Tensor:
        """Take the embeddings as an input. With M-RoPE, their last channels give the positions."""
        width = self._spec.embedding.table.shape[1]
        channels = picture_positions.CHANNELS if self._spec.has_picture_positions else 0
        rows = self._inputs.declare(names.EMBEDDINGS, [1, self._width, width + channels])
        ends = self._settings.turn_ends
        if ends and ends.marks_media and self._form.for_litert_lm and not self._form.gives_logits:
            rows, self._media = media_marks.unmark(rows)
        if channels:
            rows, self._position_channels = ops.split(rows, 2, [width, channels])
        return rows

    def _per_layer_inputs(self, x: Tensor, rows: Tensor) -> list[Tensor]:
        spec = self._spec.per_layer
        assert spec
        count = len(self._spec.blocks)
        blend = per_layer_blend(self._pool, spec, x, rows)
        return ops.split(ops.reshape(blend, [1, -1, count * spec.width]), 2, [spec.width] * count)

    def _mix(self, layer: int, spec: specs.Mixer, x: Tensor) -> Tensor:
        if isinstance(spec, specs.Attention):
            return self._attend(layer, spec, x)
        return self._recur(spec.state_shapes(layer), functools.partial(recurrent_mixer, self._pool, spec, x))

    def _recur(self, shapes: Mapping[str, Sequence[int]], layer: Recur) -> Tensor:
        """Take a layer's states as inputs, apply it, and give its new states as outputs."""
        if self._guard:
            return self._guard.recur(shapes, layer)
        before = [self._inputs.declare(name, shape) for name, shape in shapes.items()]
        mixed, after = layer(before, self._chunk)
        self._outputs.update(zip(shapes, after, strict=True))
        return mixed

    def _attend(self, layer: int, spec: specs.Attention, x: Tensor) -> Tensor:
        angles = self._angles(spec.rotary) if spec.rotary else None
        owner = layer if spec.shared_kv_layer is None else spec.shared_kv_layer
        ring = self._rings[self._ring_windows[owner]] if owner in self._ring_windows else None
        if spec.shared_kv_layer is None:
            queries, new = attention.project_qkv(self._pool, spec, x, angles)
            self._update_cache(layer, spec, new, ring)
        else:
            queries = attention.project_queries(self._pool, spec, x, angles)
        gate = attention.project_gate(self._pool, spec, x)
        if self._ragged:
            return self._ragged.attend(self._pool, spec, queries, owner, gate)
        kv = self._caches[owner]
        mask = self._masks(spec.window, spec.group_size if self._form.groups_mask else 1, ring)
        if self._form.is_live:
            return self._live_attention(ring).attend(self._pool, spec, queries, kv, mask, gate)
        tree = [self._branching(spec.group_size)] if self._form.branches else []
        return self._form.attend(self._pool, spec, queries, kv, mask, *tree, gate)

    def _attend_to_encoder(self, layer: int, spec: specs.Attention, x: Tensor) -> Tensor:
        kv = cache_inputs(spec, self._settings.memory_rows, self._sequences)
        self._inputs.update(zip(names.cross_pair(layer), kv, strict=True))
        queries = attention.project_queries(self._pool, spec, x, None)
        return self._form.cross_attend(self._pool, spec, queries, kv, None)

    def _update_cache(self, layer: int, spec: specs.Attention, new: KeysValues, ring: Ring | None) -> None:
        """Take the layer's cache as an input, write `new` to it, and give it as an output."""
        if self._ragged:
            self._ragged.write(layer, spec, new)
            return
        state_names = [state.name for state in spec.states(layer)]
        if self._form.batched:
            new = split_sequences(new)
        before = cache_inputs(spec, ring.length if ring else self._length, self._sequences)
        after = ring.write(before, new) if ring else write_cache(before, new, self._write_indices)
        self._inputs.update(zip(state_names, before, strict=True))
        self._outputs.update(zip(state_names, after, strict=True))
        self._caches[layer] = after

    def _make_chunk(self) -> Chunk:
        is_resized = not (self._form.for_litert_lm or self._form.is_one_token)
        segments = Segments(self._positions if is_resized else None)
        if self._form.is_padded:
            return replace(Chunk.padded(self._positions), segments=segments)
        return Chunk(is_one_token=not is_resized, segments=segments)

    def _make_guard(self, rows: Tensor) -> StateGuard:
        marks = None
        if thoughts := self._settings.thoughts:
            marks = find_marks(self._pool, self._spec, thoughts, self._chunk, rows, self._inputs.get(names.TOKENS))
            if self._media and self._settings.turn_ends:
                marks = with_media(self._pool, self._spec, marks, rows, self._media, self._settings.turn_ends)
        return StateGuard(self._positions, self._chunk, self._inputs.declare, marks)

    def _make_angles(self, spec: specs.Rotary) -> Angles:
        def angles_at(positions: Tensor) -> Angles:
            return tabled_angles(spec, fp16.AngleTables(positions, self._settings.context), self._is_long)

        if self._settings.reads_picture_positions:
            return picture_angles(spec, [angles_at(axis) for axis in self._positions_by_axis])
        return angles_at(self._positions)

    @functools.cached_property
    def _positions_by_axis(self) -> list[Tensor]:
        channels = self._position_channels
        assert channels
        shapes = {names.POSITION_LAG: picture_positions.LAG_SHAPE}
        lags = self._recur(shapes, functools.partial(picture_positions.lags, channels))
        return picture_positions.positions_by_axis(self._positions, channels, lags)

    def _make_ring(self, window: int) -> Ring:
        name = names.ring_laps(window)
        laps = self._inputs.declare(name, [1, 1, self._settings.ring_length(window) // LAPS_CHANNELS, LAPS_CHANNELS])
        ring = Ring(self._positions, self._make_mask(window, 1, None), laps)
        self._outputs[name] = ring.laps
        return ring

    def _make_live_attention(self, ring: Ring | None) -> LiveAttention:
        return LiveAttention(self._positions, ring.mask if ring else self._mask, is_ring=ring is not None)

    def _make_mask(self, window: int | None, group: int, ring: Ring | None) -> Tensor:
        if ring:
            return group_mask(ring.mask, group)
        mask = self._local_mask if window else self._mask
        fp16_safe = not self._form.branches  # the safe form needs positions that rise by one
        return layer_mask(mask, self._slots, window, group, context=self._settings.context, fp16_safe=fp16_safe)

    def _make_branching(self, group: int) -> attention.Branching:
        def tree_input(name: str, rows: int, columns: int) -> Tensor:
            return self._inputs.setdefault(name, placeholder([1, 1, rows, columns]))

        ancestors = tree_input(names.TREE_ANCESTORS, self._width, self._width)
        slots = tree_input(names.TREE_SLOTS, self._width, self._length)
        places = tree_input(names.TREE_PLACES, self._width, self._length)
        past = tree_input(names.TREE_PAST, 1, self._length)
        return attention.Branching(group_mask(ancestors, group), slots, places, past)
