"""Shrinks the few channels of the residual stream that are far larger than the rest. No calibration is needed.

Rotation spreads such a channel over every entry, but its size still sets the step to which they are rounded, in the
activations and in the weights that write it. So the stream carries it divided by a factor, and the layers that read it
multiply by that. In float, the logits stay the same.
"""

from dataclasses import replace

import numpy as np

from converters import specs
from converters.rotation import can_rotate
from converters.weights import Floats, Weight

_CHANNELS = 8  # how many are shrunk
_MOST_FACTOR = specs.OUTLIER_GROWTH / _CHANNELS**0.5
_LEAST_FACTOR = 1.5  # if no channel needs this much, the added ops would gain nothing
_GAIN_FLOOR = 0.1  # of a squared gain: a norm that ignores a channel tells little of its size
_STRENGTH = 0.4  # the power of a channel's estimated energy that is its factor


def smooth_model(model: specs.Model) -> specs.Model:
    """Smooth a model that is about to be rotated. One with a drafting head, or that speaks, comes back as it is."""
    if not can_rotate(model) or model.eagle or model.synthesis:
        return model
    text = model.decoder
    factors = _factors(text)
    if factors.max() < _LEAST_FACTOR:
        return model
    outliers = _outlier_rows(factors)
    inverses = np.reciprocal(factors)

    def reading(norm: specs.Norm, times: Floats = factors) -> specs.Norm:
        assert norm.weight
        return replace(norm, weight=norm.weight.with_scaled_rows(lambda: times), outliers=outliers)

    def writing(linear: specs.Linear) -> specs.Linear:
        bias = linear.bias.with_scaled_rows(lambda: inverses) if linear.bias else None
        return replace(linear, weight=linear.weight.with_scaled_rows(lambda: inverses), bias=bias)

    def smooth_block(block: specs.Block) -> specs.Block:
        return replace(
            block,
            attention_norm=reading(block.attention_norm),
            mixer=replace(block.mixer, output=writing(block.mixer.output)),
            mlp_norm=reading(block.mlp_norm),
            mlp=block.mlp.map_mlps(lambda mlp: replace(mlp, down=writing(mlp.down))),
        )

    stored = text.embedding.table
    table = replace(stored, rows=lambda start, stop: stored.rows(start, stop) * inverses, origins=())
    is_tied = text.head is stored
    decoder = replace(
        text,
        embedding=replace(text.embedding, table=table),
        blocks=[smooth_block(block) for block in text.blocks],
        norm=reading(text.norm, np.square(factors) if is_tied else factors),  # a tied head's columns have shrunk too
        head=table if is_tied else text.head,
    )
    vision = model.vision
    if vision:
        vision = replace(vision, adapter=replace(vision.adapter, projection=writing(vision.adapter.projection)))
    return replace(model, decoder=decoder, vision=vision)


def _factors(text: specs.Decoder) -> Floats:
    """Choose each channel's factor, which is 1 for most.

    Two things mark a large channel: the norms give it small gains, and the layers write it with large weights.
    """
    by_norms = []
    by_writers = []
    for block in text.blocks:
        by_norms += [_energy_under(norm) for norm in (block.attention_norm, block.mlp_norm)]
        by_writers += [block.mixer.output.weight.squared_row_lengths(), _energy_written_by(block.mlp)]
    energy = np.mean(by_norms, axis=0) * np.mean(by_writers, axis=0)
    energy /= max(float(np.median(energy)), 1e-30)
    largest = np.argsort(energy)[-_CHANNELS:]
    factors = np.ones(len(energy), np.float32)
    factors[largest] = np.clip(energy[largest] ** _STRENGTH, 1, _MOST_FACTOR)
    return factors


def _energy_written_by(spec: specs.FeedForward) -> Floats:
    """The squared length of each channel's weights. Of several experts, it is their mean."""
    return np.asarray(np.mean([mlp.down.weight.squared_row_lengths() for mlp in spec.mlps], axis=0), np.float32)


def _energy_under(norm: specs.Norm) -> Floats:
    """Guess each channel's share of the mean square, since training sets the gains to even the channels out."""
    assert norm.weight
    squares = np.square(norm.weight.read())
    typical = max(float(np.median(squares)), 1e-30)
    energy = 1 / (squares / typical + _GAIN_FLOOR)
    return np.asarray(energy / energy.mean(), np.float32)


def _outlier_rows(factors: Floats) -> Weight:
    """Make `Norm.outliers` for a stream that is divided by `factors`."""
    channels = np.flatnonzero(factors > 1)
    rows = np.zeros((len(channels), len(factors)), np.float32)
    missing_share = (np.square(factors[channels]) - 1) / len(factors)
    rows[np.arange(len(channels)), channels] = np.sqrt(missing_share * len(channels))
    return Weight.computed("norm.outliers", rows.shape, lambda: rows)
