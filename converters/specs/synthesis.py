"""What makes a decoder of speech tokens speak: the rows of its prompt, and the stages after it."""

from collections.abc import Mapping
from dataclasses import dataclass

from converters.specs.parts import Attention, Linear, Norm
from converters.specs.sound import Sound
from converters.weights import Weight
from edge.bundle import media
from edge.bundle.voice import Voice


@dataclass(frozen=True)
class Perceiver:
    """Learned queries attend to some rows, and then to each other, through one norm and one attention."""

    queries: Weight  # [1, count, width]
    norm: Norm
    attention: Attention


@dataclass(frozen=True)
class Synthesis:
    """The parts of a text-to-speech model besides its decoder.

    Text and speech each count their positions from 0. The speech tokens' table is the decoder's.
    """

    settings: media.SynthesisConfig
    sampling: Mapping[str, float]
    text: Weight
    text_positions: Weight
    speech_positions: Weight
    speaker: Linear
    perceiver: Perceiver
    emotion: Linear
    sound: Sound
    voice: Voice
    basis: Weight | None = None  # if the tables are rotated, the matrix that does it; the layers here are not
