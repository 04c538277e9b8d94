"""The second stage of synthesis, from speech tokens to sound.

A flow-matching model takes noise to a spectrogram in a few steps, and a vocoder turns that into samples. The graphs
hold the networks. The solver's loop and the vocoder's source of sines are here.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from edge.backends import Graph
from edge.bundle import names
from edge.bundle.voice import Voice

Floats = NDArray[np.float32]

RATE = 24_000

_FRAMES_PER_TOKEN = 2
_TIMES = 1 - np.cos(np.linspace(0, np.pi / 2, 11))  # the flow's ten steps, on a cosine schedule
_GUIDANCE = 0.7

_FRAME = 480  # samples
_HARMONICS = np.arange(1, 10)
_HALF_WINDOW = 8  # of the vocoder's spectra
_CHUNK = 240  # frames that are vocoded at a time
_MARGIN = 16  # frames: no sample depends on any that lie further away
_MIN_PITCH = 10  # hertz; a frame at or under it is unvoiced
_SINE_AMPLITUDE = 0.1
_VOICED_NOISE = 0.003
_UNVOICED_NOISE = 0.1 / 3
_MAX_AMPLITUDE = 0.99
# A frame of silence and one that rises hide what spills over from the voice's prompt.
_FADE_IN = np.concatenate([np.zeros(_FRAME), (1 - np.cos(np.linspace(0, np.pi, _FRAME))) / 2])


class TokenToWave:
    """Turns speech tokens into samples in three calls: `encode`, `generate_mel` and `vocode`.

    `open_graph` gives a bundle's graph by its name. `check` is called between steps, and may raise to end the work.
    """

    def __init__(self, open_graph: Callable[[str], Graph]) -> None:
        self._open = open_graph

    def encode(self, voice: Voice, tokens: Sequence[int]) -> Floats:
        """Encode one token or more as [frames, bins]. The frames of the voice's prompt come first."""
        ids = np.concatenate([voice.flow_tokens, np.asarray(tokens, np.int32)])
        inputs = {names.TOKENS: ids, names.POSITIONS: np.arange(len(ids))}
        return _run(self._open(names.FLOW), names.FLOW_ENCODE, inputs, _FRAMES_PER_TOKEN * len(ids), names.FEATURES)

    def generate_mel(
        self, voice: Voice, rows: Floats, random: np.random.Generator, check: Callable[[], object]
    ) -> Floats:
        """Solve the flow from noise to a spectrogram of [frames, bins], by Euler steps with guidance.

        The result starts where the spectrogram of the voice's prompt ends, even if the prompt's tokens end elsewhere.
        """
        flow = self._open(names.FLOW)
        prompt_frames = len(voice.flow_mel)
        speaker = voice.flow_speaker / max(float(np.linalg.norm(voice.flow_speaker)), 1e-12)
        conditions = {
            names.FEATURES: rows[None],
            names.PROMPT_SPECTROGRAM: np.pad(voice.flow_mel, [(0, len(rows) - prompt_frames), (0, 0)])[None],
            names.FLOW_SPEAKER: speaker[None, None],
        }

        def velocity(mel: Floats, time: float, conditioned: float) -> Floats:
            numbers = {names.FLOW_TIME: np.full((1, 1, 1), time), names.CONDITIONED: np.full((1, 1, 1), conditioned)}
            return _run(flow, names.FLOW_VELOCITY, {names.SPECTROGRAM: mel[None], **conditions, **numbers}, len(mel))

        mel = random.standard_normal(rows.shape, np.float32)
        for time, next_time in itertools.pairwise(_TIMES.tolist()):
            check()
            conditional = velocity(mel, time, 1.0)
            unconditional = velocity(mel, time, 0.0)
            guided = conditional + _GUIDANCE * (conditional - unconditional)
            mel += (next_time - time) * guided
        return mel[prompt_frames:]

    def predict_pitch(self, mel: Floats) -> Floats:
        """The pitch of each frame, in hertz."""
        return _run(self._open(names.VOCODER), names.PITCH, {names.SPECTROGRAM: mel[None]}, len(mel))[:, 0]

    def vocode(self, mel: Floats, random: np.random.Generator, check: Callable[[], object]) -> Floats:
        """Turn a spectrogram into samples at `RATE`, in chunks that overlap enough to equal one call on the whole."""
        vocoder = self._open(names.VOCODER)
        check()
        source = _HarmonicSource(self.predict_pitch(mel), random)
        frames = np.empty((len(mel), _FRAME), np.float32)
        for start in range(0, len(mel), _CHUNK):
            check()
            first = max(start - _MARGIN, 0)
            end = min(start + _CHUNK + _MARGIN, len(mel))
            harmonics = np.pad(source.harmonics(first, end), [(_HALF_WINDOW, _HALF_WINDOW), (0, 0)], "reflect")
            inputs = {names.SPECTROGRAM: mel[None, first:end], names.HARMONICS: harmonics[None]}
            chunk = _run(vocoder, names.WAVEFORM, inputs, end - first)
            frames[start : start + _CHUNK] = chunk[start - first :][:_CHUNK]
        samples = frames.ravel().clip(-_MAX_AMPLITUDE, _MAX_AMPLITUDE)
        samples[: len(_FADE_IN)] *= _FADE_IN[: len(samples)]
        return samples


class _HarmonicSource:
    """The vocoder's excitation: sines at the harmonics of a pitch in hertz, with noise. Unvoiced frames are noise."""

    def __init__(self, pitch: Floats, random: np.random.Generator) -> None:
        self._voiced = (pitch > _MIN_PITCH)[:, None, None]
        self._steps = pitch.astype(np.float64) / RATE  # in turns, which soon grow too many for float32
        self._starts = (np.cumsum(self._steps) - self._steps) * _FRAME
        self._phases = random.uniform(-np.pi, np.pi, len(_HARMONICS))
        self._phases[0] = 0  # only the overtones start at a random phase
        self._noise = random.standard_normal((len(pitch), _FRAME, len(_HARMONICS)), np.float32)

    def harmonics(self, first: int, end: int) -> Floats:
        """The excitation for those frames, as [samples, harmonics]."""
        turns = self._starts[first:end, None] + self._steps[first:end, None] * np.arange(1, _FRAME + 1)
        angles = 2 * np.pi * (turns % 1)[..., None] * _HARMONICS + self._phases
        sines = np.sin(angles.astype(np.float32))
        noise = self._noise[first:end]
        mixed = np.where(
            self._voiced[first:end], _SINE_AMPLITUDE * sines + _VOICED_NOISE * noise, _UNVOICED_NOISE * noise
        )
        return mixed.reshape(-1, len(_HARMONICS))


def _run(graph: Graph, name: str, inputs: dict[str, np.ndarray], rows: int, output: str | None = None) -> Floats:
    """Run a signature, and return the rows of one output. By default that is the one with the signature's name."""
    output = output or name
    if name not in graph.signatures:
        raise graph.refusal(f"has no signature {name}")
    if output not in graph.signatures[name].outputs:
        raise graph.refusal(f"gives no {output} in {name}")
    return np.asarray(graph.run(name, inputs, rows)[output][0], np.float32)
