"""Builds all the graphs of a model."""

from dataclasses import replace

from converters import specs
from converters.graph import Signature, TfliteModel
from converters.layers import media_marks, picture_positions
from converters.networks.assistant import assistant_signature
from converters.networks.conformer import conformer_graphs
from converters.networks.decoder import DecoderGraph
from converters.networks.eagle import eagle_signatures
from converters.networks.embedder import embedder_graph, end_of_media_graph, per_layer_embedder_graph
from converters.networks.flow import flow_graph
from converters.networks.speech_encoder import speech_encoder_graphs
from converters.networks.synthesis_inputs import synthesis_signatures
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
    rings: bool = False,
) -> tuple[dict[str, TfliteModel], list[StateSpec]]:
    """Return the graphs by their sections' names, and the tensors of the decoder's cache."""
    text = spec.decoder
    pool = ConstantPool(recipe, fp16_safe=True)
    encoder_pool = ConstantPool(recipe.for_encoders())
    end_tokens = _end_of_media_tokens(spec)
    takes_embeddings = separate_embedder or spec.needs_embedder
    decoder = DecoderGraph(
        text,
        pool,
        context,
        takes_embeddings,
        end_tokens=list(end_tokens.values()),
        turn_ends=spec.turn_ends,
        thoughts=spec.thoughts,
        memory_rows=spec.speech.positions.shape[0] if spec.speech else 0,
        lora_rank=lora_rank,
        dynamic=dynamic,
        picture_rows=spec.vision.rows if spec.vision and text.bidirectional_images else 0,
        ring_layers=_undrafted_layers(spec) if rings else (),
    )
    if spec.assistant:
        graphs = _with_assistant(decoder, spec.assistant, recipe)
    elif spec.eagle:
        graphs = _with_eagle(decoder, spec.eagle)
    else:
        graphs = {names.DECODER: decoder.model()}
    if takes_embeddings:
        graphs[names.EMBEDDER] = embedder_graph(pool, text.embedding)
    if spec.synthesis:
        signatures = synthesis_signatures(pool, spec.synthesis, text.embedding)
        graphs[names.EMBEDDER] = TfliteModel([*graphs[names.EMBEDDER].signatures, *signatures])
        graphs[names.FLOW] = flow_graph(encoder_pool, spec.synthesis.sound)
        graphs[names.VOCODER] = vocoder_graph(spec.synthesis.sound)
    if text.per_layer:
        graphs[names.PER_LAYER_EMBEDDER] = per_layer_embedder_graph(pool, text.per_layer)
    if spec.vision:
        graphs |= vision_graphs(encoder_pool, spec.vision, text.embedding)
    if spec.audio:
        graphs |= conformer_graphs(encoder_pool, spec.audio)
    if spec.speech:
        graphs |= speech_encoder_graphs(encoder_pool, spec.speech, text)
    for name, token in end_tokens.items():
        graphs[name] = end_of_media_graph(pool, text.embedding, token)
    if decoder.reads_picture_positions:
        graphs |= {name: _with_text_channels(graphs[name]) for name in (names.EMBEDDER, *end_tokens)}
    if spec.turn_ends and spec.turn_ends.marks_media:
        media = {names.VISION_ADAPTER: media_marks.PICTURE, names.AUDIO_ADAPTER: media_marks.CLIP}
        graphs |= {name: _with_marks(graphs[name], medium) for name, medium in media.items() if name in graphs}
    return graphs, decoder.states()


def _with_marks(adapter: TfliteModel, medium: int) -> TfliteModel:
    """Give LiteRT-LM an adapter that marks its rows. edge-lm's own stays as it is."""
    (signature,) = adapter.for_litert_lm or adapter.signatures
    outputs = {name: media_marks.mark(rows, medium) for name, rows in signature.outputs.items()}
    return TfliteModel(adapter.signatures, [Signature(signature.name, signature.inputs, outputs)])


def _with_text_channels(graph: TfliteModel) -> TfliteModel:
    """Widen the embeddings that a graph gives for text, for a decoder that reads positions from them."""
    (signature,) = graph.signatures
    rows = picture_positions.as_text(signature.outputs[names.EMBEDDINGS])
    return TfliteModel([Signature(signature.name, signature.inputs, {names.EMBEDDINGS: rows})])


def _undrafted_layers(spec: specs.Model) -> set[int]:
    """The layers whose caches no assistant reads."""
    drafted = {block.attention.shared_kv_layer for block in spec.assistant.blocks} if spec.assistant else set()
    return {layer for layer in range(len(spec.decoder.blocks)) if layer not in drafted}


def _end_of_media_tokens(spec: specs.Model) -> dict[str, int]:
    """Find the tokens that close a picture and a clip, by the names of their graphs."""
    tokens = {}
    if isinstance(spec.vision, specs.PatchVision | specs.MergingVision):
        tokens[names.END_OF_VISION] = spec.vision.end_token
    elif isinstance(spec.vision, specs.GridVision) and spec.vision.tiles:
        tokens[names.END_OF_VISION] = spec.vision.tiles.end_token
    if spec.audio and spec.audio.end_token is not None:
        tokens[names.END_OF_AUDIO] = spec.audio.end_token
    return tokens


def _with_assistant(decoder: DecoderGraph, spec: specs.Assistant, recipe: Recipe) -> dict[str, TfliteModel]:
    pool = ConstantPool(recipe.for_encoders(), fp16_safe=True)  # it is small, and each rounding error costs drafts
    sizes = assistant_signature(pool, spec, decoder.context, length=1).sizes()
    model = replace(decoder, taps=[len(decoder.spec.blocks)], has_assistant=True, other_sizes=sizes).model()
    length = model.signatures[0].inputs[names.MASK].shape[-1]
    return {
        names.DECODER: model,
        names.MTP_DRAFTER: TfliteModel([assistant_signature(pool, spec, decoder.context, length)]),
    }


def _with_eagle(decoder: DecoderGraph, spec: specs.Eagle) -> dict[str, TfliteModel]:
    embedder = decoder.spec.embedding if decoder.takes_embeddings else None
    sample = eagle_signatures(decoder.pool, spec, embedder, decoder.context, length=1)
    sizes = {size for signature in sample for size in signature.sizes()}
    model = replace(decoder, taps=spec.taps, has_eagle_head=True, other_sizes=sizes).model()
    length = model.signatures[0].inputs[names.MASK].shape[-1]
    head = eagle_signatures(decoder.pool, spec, embedder, decoder.context, length)
    return {names.DECODER: replace(model, signatures=[*model.signatures, *head])}
