"""From speech tokens to sound: the flow's steps from noise to a spectrogram, and the vocoder's source of sines."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from edge.backends import Graph
from edge.bundle import names
from edge.bundle.signatures import SignatureInfo
from edge.bundle.voice import Voice

Floats = NDArray[np.float32]

RATE = 24_000

_FRAMES_PER_TOKEN = 2
_TIMES = 1 - np.cos(np.linspace(0, np.pi / 2, 11))
_GUIDANCE = 0.7

_FRAME = 480  # samples
_HARMONICS = np.arange(1, 10)
_HALF_WINDOW = 8  # of the vocoder's spectra
_CHUNK = 240  # frames that are vocoded at a time
_MARGIN = 16  # frames: no sample depends on any that lie further away
_LEAST_PITCH = 10  # hertz; a frame at or under it is unvoiced
_SINE, _VOICED_NOISE, _UNVOICED_NOISE = 0.1, 0.003, 0.1 / 3
_LIMIT = 0.99
# A frame of silence and one that rises hide what spills over from the voice's prompt.
_FADE_IN = np.concatenate([np.zeros(_FRAME), (1 - np.cos(np.linspace(0, np.pi, _FRAME))) / 2])


class TokenToWave:
    """`open` gives a bundle's graph by its name. Each stage calls `check` between its steps, which may raise."""

    def __init__(self, open: Callable[[str], Graph]) -> None:
        self._open = open

    def encode(self, voice: Voice, tokens: Sequence[int]) -> Floats:
        """[frames, bins], for one token or more, with the frames of the voice's prompt first."""
        ids = np.concatenate([voice.flow_tokens, np.asarray(tokens, np.int32)])
        inputs = {names.TOKENS: ids, names.POSITIONS: np.arange(len(ids))}
        return _run(self._open(names.FLOW), names.FLOW_ENCODE, inputs, _FRAMES_PER_TOKEN * len(ids), names.FEATURES)

    def mel(self, voice: Voice, rows: Floats, random: np.random.Generator, check: Callable[[], object]) -> Floats:
        """[frames, bins]. It starts where the prompt's spectrogram ends, even if its tokens end elsewhere."""
        flow, known = self._open(names.FLOW), len(voice.flow_mel)
        speaker = voice.flow_speaker / max(float(np.linalg.norm(voice.flow_speaker)), 1e-12)
        conditions = {
            names.FEATURES: rows[None],
            names.PROMPT_SPECTROGRAM: np.pad(voice.flow_mel, [(0, len(rows) - known), (0, 0)])[None],
            names.FLOW_SPEAKER: speaker[None, None],
        }

        def velocity(mel: Floats, time: float, conditioned: float) -> Floats:
            numbers = {names.FLOW_TIME: np.full((1, 1, 1), time), names.CONDITIONED: np.full((1, 1, 1), conditioned)}
            return _run(flow, names.FLOW_VELOCITY, {names.SPECTROGRAM: mel[None], **conditions, **numbers}, len(mel))

        mel = random.standard_normal(rows.shape, np.float32)
        for time, following in itertools.pairwise(_TIMES.tolist()):
            check()
            conditional, plain = velocity(mel, time, 1.0), velocity(mel, time, 0.0)
            mel += (following - time) * (conditional + _GUIDANCE * (conditional - plain))
        return mel[known:]

    def pitch(self, mel: Floats) -> Floats:
        """Each frame's, in hertz."""
        return _run(self._open(names.VOCODER), names.PITCH, {names.SPECTROGRAM: mel[None]}, len(mel))[:, 0]

    def waveform(self, mel: Floats, random: np.random.Generator, check: Callable[[], object]) -> Floats:
        """Samples at `RATE`. The chunks overlap by enough to give what one call on the whole would."""
        vocoder = self._open(names.VOCODER)
        check()
        source = _Source(self.pitch(mel), random)
        frames = np.empty((len(mel), _FRAME), np.float32)
        for start in range(0, len(mel), _CHUNK):
            check()
            first, end = max(start - _MARGIN, 0), min(start + _CHUNK + _MARGIN, len(mel))
            harmonics = np.pad(source.harmonics(first, end), [(_HALF_WINDOW, _HALF_WINDOW), (0, 0)], "reflect")
            inputs = {names.SPECTROGRAM: mel[None, first:end], names.HARMONICS: harmonics[None]}
            chunk = _run(vocoder, names.WAVEFORM, inputs, end - first)
            frames[start : start + _CHUNK] = chunk[start - first :][:_CHUNK]
        samples = frames.ravel().clip(-_LIMIT, _LIMIT)
        samples[: len(_FADE_IN)] *= _FADE_IN[: len(samples)]
        return samples


class _Source:
    """The harmonics of a pitch in hertz, each from a random phase and with noise. Unvoiced frames have only noise."""

    def __init__(self, pitch: Floats, random: np.random.Generator) -> None:
        self._voiced = (pitch > _LEAST_PITCH)[:, None, None]
        self._steps = pitch.astype(np.float64) / RATE  # in turns, which soon grow too many for float32
        self._starts = (np.cumsum(self._steps) - self._steps) * _FRAME
        self._phases = random.uniform(-np.pi, np.pi, len(_HARMONICS)) * (_HARMONICS > 1)
        self._noise = random.standard_normal((len(pitch), _FRAME, len(_HARMONICS)), np.float32)

    def harmonics(self, first: int, end: int) -> Floats:
        """[samples, harmonics] for those frames."""
        turns = self._starts[first:end, None] + self._steps[first:end, None] * np.arange(1, _FRAME + 1)
        sines = np.sin((2 * np.pi * (turns % 1)[..., None] * _HARMONICS + self._phases).astype(np.float32))
        noise = self._noise[first:end]
        mixed = np.where(self._voiced[first:end], _SINE * sines + _VOICED_NOISE * noise, _UNVOICED_NOISE * noise)
        return mixed.reshape(-1, len(_HARMONICS))


def _signature(graph: Graph, name: str) -> SignatureInfo:
    if name not in graph.signatures:
        raise graph.refusal(f"has no signature {name}")
    return graph.signatures[name]


def _run(graph: Graph, name: str, inputs: dict[str, np.ndarray], rows: int, output: str | None = None) -> Floats:
    """One output's rows. Most are named after their signature."""
    if (output := output or name) not in _signature(graph, name).outputs:
        raise graph.refusal(f"gives no {output} in {name}")
    return np.asarray(graph.run(name, inputs, rows)[output][0], np.float32)
