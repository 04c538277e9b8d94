"""What a model is, in the terms of its paper. Families write specs, and layers and networks turn them into ops."""

from dataclasses import dataclass

from converters.specs.decoders import (
    OPENER_REACH,
    Assistant,
    Clusters,
    Decoder,
    Eagle,
    Embedding,
    PerLayerEmbedding,
    StrayEnd,
    Thoughts,
    TurnEnds,
)
from converters.specs.encoders import (
    Conformer,
    ConformerBlock,
    ConformerConvolution,
    ConformerFeed,
    CumulativeNorm,
    FixedRows,
    GridVision,
    LocalAttention,
    MergingVision,
    PatchVision,
    PositionTable,
    Projector,
    Spectrogram,
    SpeechEncoder,
    TileLayout,
    Tiles,
)
from converters.specs.mobilenet import MobileNet
from converters.specs.parts import (
    ACTIVATIONS,
    OUTLIER_GROWTH,
    AltUp,
    Attention,
    Block,
    CausalConvolution,
    Convolution,
    Experts,
    FeedForward,
    Laurel,
    Linear,
    Mixer,
    Mlp,
    Norm,
    PerLayerMix,
    RecurrentMixer,
    Rotary,
    Router,
    ShortConv,
)
from converters.specs.scans import SEGMENT, GatedDelta, Mamba2, Scan
from converters.specs.synthesis import Perceiver, Synthesis

__all__ = [
    "ACTIVATIONS",
    "OPENER_REACH",
    "OUTLIER_GROWTH",
    "SEGMENT",
    "AltUp",
    "Assistant",
    "Attention",
    "Block",
    "CausalConvolution",
    "Clusters",
    "Conformer",
    "ConformerBlock",
    "ConformerConvolution",
    "ConformerFeed",
    "Convolution",
    "CumulativeNorm",
    "Decoder",
    "Eagle",
    "Embedding",
    "Experts",
    "FeedForward",
    "FixedRows",
    "GatedDelta",
    "GridVision",
    "Laurel",
    "Linear",
    "LocalAttention",
    "Mamba2",
    "MergingVision",
    "Mixer",
    "Mlp",
    "MobileNet",
    "Model",
    "Norm",
    "PatchVision",
    "PerLayerEmbedding",
    "PerLayerMix",
    "Perceiver",
    "PositionTable",
    "Projector",
    "RecurrentMixer",
    "Rotary",
    "Router",
    "Scan",
    "ShortConv",
    "Spectrogram",
    "SpeechEncoder",
    "StrayEnd",
    "Synthesis",
    "Thoughts",
    "TileLayout",
    "Tiles",
    "TurnEnds",
    "Vision",
]

Vision = GridVision | PatchVision | MergingVision | MobileNet


@dataclass(frozen=True)
class Model:
    """A decoder, with the encoders, drafter and stages of synthesis that come with it."""

    decoder: Decoder
    vision: Vision | None = None
    audio: Conformer | None = None
    speech: SpeechEncoder | None = None
    synthesis: Synthesis | None = None
    assistant: Assistant | None = None
    eagle: Eagle | None = None
    turn_ends: TurnEnds | None = None
    thoughts: Thoughts | None = None  # of a hybrid that thinks
    kind: str = "generic_model"  # which of LiteRT-LM's processors prepares its prompts

    @property
    def needs_embedder(self) -> bool:
        """Whether the decoder must be given embeddings, and not token ids."""
        return any((self.decoder.per_layer, self.vision, self.audio, self.assistant, self.synthesis))
