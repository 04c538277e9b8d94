"""Builds a model's graphs, and makes the bundle's sections of them and of its metadata."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from converters import specs
from converters.chat import Chat
from converters.graph import TfliteModel
from converters.graph.external import movable_weights
from converters.networks.model import build
from converters.portability import Portability
from converters.quantize import CARRY_OVER, RECIPES, Recipe
from edge.bundle import external, names
from edge.bundle.container import Kind, Part, write_bundle
from edge.bundle.gpu import ACTIVATIONS_KEY, BACKENDS_KEY, EDGE_LM_BACKEND
from edge.bundle.metadata import Extras, Metadata, metadata_parts
from edge.bundle.provenance import Provenance
from edge.bundle.states import StateSpec
from edge.bundle.voice import voice_part

Progress = Callable[[int, int], None]

_BIDIRECTIONAL_MASKS = {None: [], "sliding": [names.LOCAL_MASK], "all": [names.MASK]}


@dataclass(frozen=True)
class Layout:
    """The options of `convert` that shape the graphs."""

    quantize: str
    context: int
    lora_rank: int | None
    separate_embedder: bool
    dynamic: bool
    kv_cache_type: str
    sliding_cache: str
    activation_data_type: str
    external_weights: bool


@dataclass(frozen=True)
class Package:
    """All that goes into a bundle. `sampling` has its default generation options."""

    spec: specs.Model
    family: str
    chat: Chat
    portable: Portability
    sampling: Mapping[str, Any]
    layout: Layout
    source: Provenance = field(default_factory=Provenance)
    has_grids: bool = False  # whether the source's layers are mostly in 4 bits already

    @property
    def recipe(self) -> Recipe:
        """How the weights are stored, before any calibration."""
        if self.has_grids and self.layout.quantize == "int4":
            return CARRY_OVER
        return RECIPES[self.layout.quantize]

    def write(self, path: Path, recipe: Recipe, progress: Progress | None = None, *, hollow: bool = False) -> None:
        """A hollow bundle has holes for its weights, and no checksums. It is quick to write, and only shows sizes."""
        layout = self.layout
        graphs, states = build(
            self.spec, recipe, layout.context, layout.separate_embedder, layout.lora_rank, layout.dynamic, self._rings()
        )
        tokenizer = self.portable.template.tokenizer if self.portable.template else self.chat.tokenizer
        parts = metadata_parts(self._metadata(states), tokenizer.serialized())
        if self.spec.synthesis:
            parts.append(voice_part(self.spec.synthesis.voice))
        is_cpu_only = layout.kv_cache_type == "int8" or bool(self.spec.decoder.mixtures)
        constraints = _backend_constraints(graphs, self.portable, is_cpu_only)
        stored = _with_table_once(graphs)
        if layout.external_weights:
            stored = _with_external_weights(stored)
        parts += _graph_parts(stored, layout.activation_data_type, constraints, progress, hollow)
        write_bundle(path, parts, with_checksums=not hollow)

    def _rings(self) -> bool:
        if self.layout.sliding_cache != "auto":
            return self.layout.sliding_cache == "ring"
        return not (self.chat.markup and self.chat.markup.thought)

    def _metadata(self, states: Sequence[StateSpec]) -> Metadata:
        chat = self.chat
        template = self.portable.template
        kind = chat.kind(self.spec)
        return Metadata(
            context=self.layout.context,
            states=states,
            start_token=chat.start_token,
            stop_tokens=chat.stop_tokens,
            template=template.source if template else None,
            affixes=template.affixes if template else None,
            extras=self._extras(),
            kind=kind,
            thought=chat.markup.thought if chat.markup else None,
            empty_thought=chat.markup.empty_thought if chat.markup and _drops_thoughts(self.spec, states) else None,
            calls_tools=kind in chat.tool_kinds,
            python_calls=chat.python_calls(kind),
            bidirectional_masks=_BIDIRECTIONAL_MASKS[self.spec.decoder.bidirectional_images],
        )

    def _extras(self) -> Extras:
        spec = self.spec
        template = self.chat.template
        rotary_switch = spec.decoder.rotary_switch(self.layout.context)
        return Extras(
            family=self.family,
            quantization=self.layout.quantize,
            kv_cache_type="int8" if spec.decoder.int8_cache else "fp32",
            active_expert_share=_active_expert_share(spec.decoder),
            resizable=True,
            widest_call=spec.decoder.widest_call,
            rotary_switch=rotary_switch,
            context=self.layout.context if rotary_switch else None,
            litert_lm_problem=self.portable.problem,
            source_template=template.source if template else None,
            template_tokens=template.tokens if template else {},
            system=self.chat.system,
            source=self.source,
            sampling=self.sampling,
            vision=spec.vision.settings if spec.vision else None,
            hearing=spec.audio.settings if spec.audio else None,
            transcription=spec.speech.settings if spec.speech else None,
            synthesis=spec.synthesis.settings if spec.synthesis else None,
        )


def _active_expert_share(decoder: specs.Decoder) -> float | None:
    if not decoder.mixtures:
        return None
    chosen = sum(mixture.router.top_k for mixture in decoder.mixtures)
    return chosen / sum(len(mixture.experts) for mixture in decoder.mixtures)


def _backend_constraints(graphs: Collection[str], portable: Portability, is_cpu_only: bool) -> dict[str, str]:
    """The only backends that may run a graph, for each that has such a limit."""
    if portable.problem:
        return dict.fromkeys(graphs, EDGE_LM_BACKEND)
    return dict.fromkeys([names.DECODER, names.MTP_DRAFTER], "cpu") if is_cpu_only else {}


def _with_table_once(graphs: Mapping[str, TfliteModel]) -> Mapping[str, TfliteModel]:
    """Make the embedder the decoder's guest, if its table is also the decoder's head."""
    decoder = graphs[names.DECODER]
    embedder = graphs.get(names.EMBEDDER)
    if not (embedder and embedder.weights & decoder.weights):
        return graphs
    others = {name: model for name, model in graphs.items() if name != names.EMBEDDER}
    return others | {names.DECODER: replace(decoder, guest=embedder.signatures)}


def _with_external_weights(graphs: Mapping[str, TfliteModel]) -> Mapping[str, TfliteModel]:
    """Move the matrices out of each graph for which LiteRT-LM reads a weights section."""
    moved = dict(graphs)
    for name in graphs.keys() & external.LITERT_LM_GRAPHS:
        model = graphs[name]
        if name in (names.EMBEDDER, names.PER_LAYER_EMBEDDER):
            weights = movable_weights((), cpu_signatures=model.signatures)
        else:
            ragged = [each for each in model.signatures if each.name.endswith(names.RAGGED)]
            others = [each for each in model.signatures if not each.name.endswith(names.RAGGED)]
            weights = movable_weights([*others, *(model.for_litert_lm or ())], [*ragged, *(model.guest or ())])
        moved[name] = replace(model, external=weights)
    return moved


def _graph_parts(
    graphs: Mapping[str, TfliteModel],
    precision: str,
    constraints: Mapping[str, str],
    progress: Progress | None,
    hollow: bool,
) -> list[Part]:
    """The bundle's sections for the graphs, which report progress as their weights are written."""
    done = 0
    total = sum(model.weight_bytes() for model in graphs.values())

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress:
            progress(done, total)

    def items(name: str) -> dict[str, str]:
        """A section's metadata.

        A GPU computes in float16 unless told otherwise, and the squares in an encoder's norms overflow that.
        """
        may_use_fp16 = name in (names.DECODER, names.MTP_DRAFTER)
        backends = {BACKENDS_KEY: constraints[name]} if name in constraints else {}
        return {"model_type": name, ACTIVATIONS_KEY: precision if may_use_fp16 else "fp32", **backends}

    def part(name: str, model: TfliteModel) -> Part:
        guest_items = items(names.EMBEDDER) if model.guest else {}
        write = functools.partial(model.write, advance=advance, hollow=hollow)
        return Part(Kind.GRAPH, write, items(name), guest_items)

    return [part(name, model) for name, model in graphs.items()]


def _drops_thoughts(spec: specs.Model, states: Sequence[StateSpec]) -> bool:
    """Whether LiteRT-LM can go back to before a thought, however long the reply was."""
    knows_the_token = spec.turn_ends is not None and spec.turn_ends.before_thought is not None
    has_rings = any(state.reach == "local" for state in states)
    return knows_the_token and not has_rings and (spec.thoughts is not None or not spec.decoder.is_hybrid)
