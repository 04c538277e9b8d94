"""All the graphs of a model."""

from dataclasses import replace

from converters import specs
from converters.graph import Model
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
from converters.quantize import Recipe, Store
from edge.bundle import names
from edge.bundle.states import State


def build(
    spec: specs.Model,
    recipe: Recipe,
    context: int,
    separate_embedder: bool,
    lora_rank: int | None = None,
    dynamic: bool = False,
) -> tuple[dict[str, Model], list[State]]:
    """The graphs by their sections' names, and the tensors of the decoder's cache."""
    text, store, encoders = spec.decoder, Store(recipe, half=True), Store(recipe.for_encoders())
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
        tensors = assistant_signature(store, spec.assistant, context, length=1).tensors()
        sizes = {size for tensor in tensors for size in tensor.shape}
        decoder = replace(decoder, taps=[len(text.blocks)], other_sizes=sizes)
    head = eagle_signatures(store, spec.eagle, text.embedding if takes_embeddings else None) if spec.eagle else []
    if spec.eagle:
        sizes = {size for signature in head for tensor in signature.tensors() for size in tensor.shape}
        decoder = replace(decoder, taps=spec.eagle.taps, followed=True, other_sizes=sizes)

    signatures = [*decoder.model().signatures, *head]
    official = (names.DECODE, names.PREFILL, *([names.VERIFY] if spec.assistant else []))
    graphs = {
        names.DECODER: Model(signatures, {each.name for each in signatures if not each.name.startswith(official)})
    }
    if spec.assistant:
        length = graphs[names.DECODER].signatures[0].inputs[names.MASK].shape[-1]
        own = Store(recipe.for_encoders(), half=True)  # it is small, and each rounding error costs drafts
        graphs[names.MTP_DRAFTER] = Model([assistant_signature(own, spec.assistant, context, length)])
    if takes_embeddings:
        graphs[names.EMBEDDER] = embedder(store, text.embedding)
    if spec.synthesis:
        script = script_signatures(store, spec.synthesis, text.embedding)
        graphs[names.EMBEDDER] = Model([*graphs[names.EMBEDDER].signatures, *script])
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
