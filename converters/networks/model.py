"""All the graphs of a model."""

from collections.abc import Sequence
from dataclasses import replace

from converters import specs
from converters.graph import Signature, TfliteModel
from converters.networks.assistant import assistant_signature
from converters.networks.conformer import conformer_graphs
from converters.networks.decoder import DecoderGraph
from converters.networks.eagle import eagle_signatures
from converters.networks.embedder import embedder, end_of_media, per_layer_embedder
from converters.networks.flow import flow_graph
from converters.networks.script import script_signatures
from converters.networks.speech import speech_graphs
from converters.networks.vision import vision_graphs
from converters.networks.vocoder import vocoder_graph
from converters.quantize import ConstantPool, Recipe
from edge.bundle import names
from edge.bundle.states import StateSpec


def build(
    spec: specs.Model,
    recipe: Recipe,
    context: int,
    separate_embedder: bool,
    lora_rank: int | None = None,
    dynamic: bool = False,
) -> tuple[dict[str, TfliteModel], list[StateSpec]]:
    """The graphs by their sections' names, and the tensors of the decoder's cache."""
    text, store, encoders = spec.decoder, ConstantPool(recipe, half=True), ConstantPool(recipe.for_encoders())
    towers = {names.END_OF_VISION: spec.vision, names.END_OF_AUDIO: spec.audio}
    ends = {
        name: tower.end_token
        for name, tower in towers.items()
        if isinstance(tower, specs.PatchVision | specs.Conformer)
    }
    takes_embeddings = any((separate_embedder, text.per_layer, spec.vision, spec.audio, spec.assistant, spec.synthesis))
    memory_rows = spec.speech.positions.shape[0] if spec.speech else 0
    picture_rows = spec.vision.rows if spec.vision and text.bidirectional_images else 0
    decoder = DecoderGraph(
        text, store, context, takes_embeddings, list(ends.values()), memory_rows, lora_rank, dynamic, picture_rows
    )
    if spec.assistant:
        graphs = _with_assistant(decoder, spec.assistant, recipe)
    elif spec.eagle:
        graphs = _with_eagle(decoder, spec.eagle)
    else:
        graphs = {names.DECODER: _decoder_file(decoder.model().signatures)}
    if takes_embeddings:
        graphs[names.EMBEDDER] = embedder(store, text.embedding)
    if spec.synthesis:
        script = script_signatures(store, spec.synthesis, text.embedding)
        graphs[names.EMBEDDER] = TfliteModel([*graphs[names.EMBEDDER].signatures, *script])
        graphs[names.FLOW] = flow_graph(encoders, spec.synthesis.sound)
        graphs[names.VOCODER] = vocoder_graph(spec.synthesis.sound)
    if text.per_layer:
        graphs[names.PER_LAYER_EMBEDDER] = per_layer_embedder(store, text.per_layer)
    if spec.vision:
        graphs |= vision_graphs(encoders, spec.vision)
    if spec.audio:
        graphs |= conformer_graphs(encoders, spec.audio)
    if spec.speech:
        graphs |= speech_graphs(encoders, spec.speech, text)
    graphs |= {name: end_of_media(store, text.embedding, token) for name, token in ends.items()}
    return graphs, decoder.states()


def _with_assistant(decoder: DecoderGraph, spec: specs.Assistant, recipe: Recipe) -> dict[str, TfliteModel]:
    store = ConstantPool(recipe.for_encoders(), half=True)  # it is small, and each rounding error costs drafts
    sizes = assistant_signature(store, spec, decoder.context, length=1).sizes()
    signatures = replace(decoder, taps=[len(decoder.spec.blocks)], other_sizes=sizes).model().signatures
    length = signatures[0].inputs[names.MASK].shape[-1]
    return {
        names.DECODER: _decoder_file(signatures, names.VERIFY),
        names.MTP_DRAFTER: TfliteModel([assistant_signature(store, spec, decoder.context, length)]),
    }


def _with_eagle(decoder: DecoderGraph, spec: specs.Eagle) -> dict[str, TfliteModel]:
    head = eagle_signatures(decoder.store, spec, decoder.spec.embedding if decoder.takes_embeddings else None)
    sizes = {size for signature in head for size in signature.sizes()}
    signatures = replace(decoder, taps=spec.taps, followed=True, other_sizes=sizes).model().signatures
    return {names.DECODER: _decoder_file([*signatures, *head])}


def _decoder_file(signatures: Sequence[Signature], *also_shown: str) -> TfliteModel:
    """Other runtimes see only the signatures that LiteRT-LM calls."""
    shown = names.DECODE, names.PREFILL, *also_shown
    return TfliteModel(signatures, hidden={each.name for each in signatures if not each.name.startswith(shown)})
