"""Takes a text through the decoder a block at a time, and rounds each block's weights by what they saw."""

import logging
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from converters import quantize, specs
from converters.calibration.blocks import EXPERTS_INPUT, STREAM, BlockGraph, BlockInputs, Group, embed_ids
from converters.calibration.experts import round_experts
from converters.calibration.gptq import Moments, Rounded, round_together
from converters.calibration.sensitivity import Predictions, disturbance, most_sensitive
from converters.calibration.text import TokenMatrix, read_text, sample_text
from converters.chat import Chat
from converters.graph import DType, Tensor, WeightChunk, WeightStream
from converters.weights import BLOCK, Floats, Weight
from edge.errors import CheckpointError, StorageError

_LOG = logging.getLogger("edge")
_SAMPLING_SHARE = 0.25  # the share of the work that goes to writing the text, when the model does that
_ROWS_AT_ONCE = 2048  # tokens that join the moments in one product


def calibrate(
    model: specs.Model,
    plain: quantize.Recipe,
    chat: Chat,
    file: str | os.PathLike[str] | None,
    advance: Callable[[float], None],
) -> quantize.Recipe:
    """Refine a 4-bit recipe, from `file` or the model's own text. `advance` gets the fraction that is done."""
    spec = model.decoder
    encoding = plain.linear
    assert isinstance(encoding, quantize.Int4)
    if model.speech or model.synthesis:
        _LOG.warning("a speech model cannot be calibrated on text, so int4 uses the scale search alone")
        return plain
    ids = None if file is None else read_text(spec, chat, file)
    sampling_share = _SAMPLING_SHARE if ids is None else 0
    advance(0)
    try:
        if ids is None:
            ids = sample_text(spec, chat, lambda done: advance(sampling_share * done))
        spill = _Spill(encoding)
        sweep = _Sweep(spec, ids, spill)
        for index in range(len(spec.blocks)):
            sweep.round_block(index)
            advance(sampling_share + (1 - sampling_share) * (index + 1) / len(spec.blocks))
    except OSError as error:
        advice = "make room there, set TMPDIR, or pass --no-calibration"
        raise StorageError(f"cannot calibrate in the temporary folder ({error.strerror}): {advice}") from error
    return replace(
        plain,
        linear=lambda weight: spill.tensor(weight) or plain.linear(weight),
        sensitive=frozenset(most_sensitive(sweep.costs(), encoding)),
    )


class _Spill:
    """Rounded weights, which wait in a nameless file until the bundle is written."""

    def __init__(self, encoding: quantize.Int4) -> None:
        self.encoding = encoding
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: dict[Weight, int] = {}

    def put(self, weight: Weight, rounded: Rounded) -> None:
        self._places[weight] = self._file.seek(0, os.SEEK_END)
        for array in self.encoding.chunk(*rounded):
            np.save(self._file, np.asarray(array))
        self._file.flush()

    def tensor(self, weight: Weight) -> Tensor | None:
        """Return the constant for a weight, or None if it was not rounded here."""
        if weight not in self._places:
            return None

        def pieces() -> Iterator[WeightChunk]:
            self._file.seek(self._places[weight])
            values = np.load(self._file)
            scales = np.load(self._file)
            yield WeightChunk(values, scales)

        stream = WeightStream(pieces, self.encoding.block)
        return Tensor(weight.shape, DType.INT4, stream, weight.name)


class _Sweep:
    """Takes the text through the float model, and rounds each block on the way.

    The first sequence is also the probe. Each block adds a copy of it that has passed through the rounded weights, and
    goes on in float, so that at the end the copy's predictions show what that block alone costs.
    """

    def __init__(self, spec: specs.Decoder, ids: TokenMatrix, spill: _Spill) -> None:
        self._spec = spec
        self._ids = ids
        self._spill = spill
        self._states: list[BlockInputs] = [{STREAM: embed_ids(spec.embedding, row)} for row in ids]
        self._copies: list[BlockInputs] = []
        self._shares: list[dict[Weight, float]] = []  # how much each of a block's tensors disturbs its output

    def round_block(self, index: int) -> None:
        probe = self._ids[0]
        before = self._states[0]

        def run_probe(replaced: dict[Weight, Floats]) -> BlockInputs:
            return BlockGraph(self._spec, index, len(probe), replaced).run(probe, before)[0]

        values: dict[Weight, Floats] = {}
        for group, moments in self._advance(index).items():
            for weight, rounded in round_together(group, moments, self._spill.encoding):
                self._spill.put(weight, rounded)
                values[weight] = rounded.values()
        self._round_experts(self._spec.blocks[index].mlp)
        after = self._states[0][STREAM]
        shares = {}
        for weight, rounded_values in values.items():
            shares[weight] = disturbance(after, run_probe({weight: rounded_values})[STREAM])
        self._shares.append(shares)
        self._copies.append(run_probe(values))

    def _round_experts(self, spec: specs.FeedForward) -> None:
        """Experts are too many to probe one by one, so none keeps 8 bits."""
        if isinstance(spec, specs.Experts):
            rows = np.concatenate([state.pop(EXPERTS_INPUT)[0] for state in self._states])
            for weight, rounded in round_experts(spec, rows, self._spill.encoding):
                self._spill.put(weight, rounded)

    def costs(self) -> dict[Weight, float]:
        """Estimate the KL divergence that each tensor's rounding causes, as its share of its block's."""
        predictions = Predictions(self._spec, self._states[0][STREAM])
        costs: dict[Weight, float] = {}
        for copy, shares in zip(self._copies, self._shares, strict=True):
            rate = predictions.divergence(copy[STREAM]) / (sum(shares.values()) or 1)
            costs |= {weight: rate * share for weight, share in shares.items()}
        return costs

    def _advance(self, index: int) -> dict[Group, Moments]:
        """Take every sequence and copy through the block, and return what the layers that can be int4 saw."""
        count, length = self._ids.shape
        graph = BlockGraph(self._spec, index, length)
        step = max(_ROWS_AT_ONCE // length, 1)
        widths = {group: group[0].shape[1] for group in graph.groups.values()}
        moments = {group: Moments(width) for group, width in widths.items() if width % BLOCK == 0}
        for first in range(0, count, step):
            batch = slice(first, first + step)
            self._states[batch], seen = zip(*map(graph.run, self._ids[batch], self._states[batch]), strict=True)
            if not all(np.isfinite(state[STREAM]).all() for state in self._states[batch]):
                raise CheckpointError(f"layer {index} gives numbers that are not finite: the weights may be damaged")
            for group, sums in moments.items():
                sums.add(np.concatenate([inputs[group] for inputs in seen]))
        self._copies = [graph.run(self._ids[0], copy)[0] for copy in self._copies]
        return moments
