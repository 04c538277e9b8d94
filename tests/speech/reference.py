"""Chatterbox's own sound model with random weights, and the files that its makers would release for it."""

import contextlib
import math
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from chatterbox.models.s3gen import S3Gen
from torch import nn

CODES, SPEAKER_WIDTH, MEL_BINS = 6561, 192, 80


def s3gen(seed=0, *, full=False):
    """Every kind of layer at its released width. Unless `full`, the flow keeps only two of each repeated one."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = S3Gen().eval()
        if not full:
            _shorten(model)
        for part in (model.flow, model.mel2wav):
            for layer in part.modules():
                _randomise(layer)
        _balance(model.mel2wav)
    return model.requires_grad_(False)


def _shorten(model):
    encoder, estimator = model.flow.encoder, model.flow.decoder.estimator
    del encoder.encoders[2:], encoder.up_encoders[2:], estimator.mid_blocks[2:]
    for stage in (*estimator.down_blocks, *estimator.mid_blocks, *estimator.up_blocks):
        del stage[1][2:]
    del model.tokenizer.encoder.blocks[:]  # 120M weights that only a new voice needs


def _randomise(layer):
    """Each layer keeps the size of its input, and no bias, gain or slope is left at a value that hides it."""
    if hasattr(layer, "parametrizations"):
        gain, direction = layer.parametrizations.weight.original0, layer.parametrizations.weight.original1
        direction.normal_()
        gain.uniform_(0.7, 1.3)
        if isinstance(layer, nn.ConvTranspose1d):
            gain *= math.sqrt(layer.stride[0] / 2)
    elif isinstance(layer, nn.Linear | nn.Conv1d):
        layer.weight.normal_(std=layer.weight[0].numel() ** -0.5)
    elif isinstance(layer, nn.LayerNorm):
        layer.weight.uniform_(0.7, 1.3)
    for name, values in layer.named_parameters(recurse=False):
        if name == "bias":
            values.normal_(std=0.1)
        elif name == "alpha":
            values.uniform_(0.5, 2)
        elif name.startswith("pos_bias"):
            values.normal_(std=0.5)


def _balance(vocoder):
    """For a pitch that is voiced in some frames only, a source that is heard, and a waveform well inside its limits."""
    for block in (*vocoder.resblocks, *vocoder.source_resblocks):
        for convolution in block.convs2:
            convolution.parametrizations.weight.original0.mul_(0.3)
    vocoder.conv_pre.parametrizations.weight.original0.mul_(0.5)
    vocoder.conv_post.parametrizations.weight.original0.mul_(0.3)
    vocoder.conv_post.bias[:9] -= 1
    vocoder.m_source.l_linear.weight.mul_(3)
    vocoder.f0_predictor.classifier.weight.mul_(100)


def flow_conditioning(seed, tokens=6, frames=None):
    """The `gen` half of a conds.pt."""
    random = torch.Generator().manual_seed(seed)
    return {
        "prompt_token": torch.randint(CODES, (1, tokens), generator=random),
        "prompt_token_len": torch.tensor([tokens]),
        "prompt_feat": torch.randn(1, frames or 2 * tokens, MEL_BINS, generator=random),
        "prompt_feat_len": None,
        "embedding": torch.randn(1, SPEAKER_WIDTH, generator=random),
    }


def save_s3gen(model, folder):
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    safetensors.torch.save_file(tensors, folder / "s3gen.safetensors")
    return folder


@contextlib.contextmanager
def drawing_from(random):
    """Makes the flow and the vocoder draw their noise from a NumPy generator, in the order in which edge-lm does."""

    def normal(like):
        if like.shape[-1] == 1:  # the vocoder draws this last, and never uses it
            return torch.zeros_like(like)
        return torch.from_numpy(random.standard_normal(like.shape[:0:-1], np.float32).T[None].copy())

    def uniform(self, sample_shape):
        return torch.from_numpy(random.uniform(float(self.low), float(self.high), sample_shape)).float()

    with mock.patch("torch.randn_like", normal), mock.patch("torch.distributions.Uniform.sample", uniform):
        yield
