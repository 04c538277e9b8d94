"""Decoders with a fixed batch or with no KV cache, as Google's exporter wrote them from one checkpoint."""

from edge.bundle import names
from edge.bundle.container import Kind, Part
from tests.support.foreign import repacked
from tests.support.paths import FIXTURES

FORMS = FIXTURES / "llama-forms"
CHECKPOINT = FORMS / "checkpoint"
BATCH_SIZES = {"whole-batch": 2, "decode-batch": 3}


def with_decoder(graph, target, extra=()):
    """A bundle with the checkpoint's tokenizer and template, around a decoder or the function that writes one."""
    decoder = Part(Kind.GRAPH, graph, {"model_type": names.DECODER})
    without = [Kind.GRAPH, Kind.EXECUTOR_METADATA]
    return repacked(FORMS / "model.litertlm", target, without=without, extra=[decoder, *extra])


def bundle_of(form, folder):
    if form == "whole-batch":
        return FORMS / "model.litertlm"
    return with_decoder((FORMS / f"{form}.tflite").read_bytes(), folder / f"{form}.litertlm")
