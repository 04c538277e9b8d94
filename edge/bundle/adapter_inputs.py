"""The inputs through which LiteRT-LM takes an adapter. It has names only for the projections of attention."""

import re

from edge.bundle import names
from edge.bundle.container import FLATBUFFER_ERRORS, Bundle, Kind
from edge.bundle.signatures import read_signatures
from edge.bundle.tflite import each, schema

RANKS = (16, 32)  # LiteRT-LM loads no adapter of another rank
FACTOR_PREFIX = "lora_atten_"

# Until a chat names an adapter, LiteRT-LM leaves the inputs with whatever was in their memory. So a bundle uses them
# only while one more input holds these numbers, which each adapter's file has. The name is one that LiteRT-LM fills.
MARK_INPUT = "query_w_prime_left_0"
MARK = tuple(b"edge-lm adapter!")  # small whole numbers are exact in float16 too

_PROJECTION = re.compile(r"(?:.+\.)?layers\.(\d+)\.self_attn\.(q|k|v|o|qkv)_proj")


def padded_rank(lora_rank: int) -> int:
    """The rank of LiteRT-LM's inputs, in a bundle that was converted with `lora_rank`."""
    return next((rank for rank in RANKS if rank >= lora_rank), RANKS[-1])


def has_names(module: str) -> bool:
    """Whether LiteRT-LM can adapt this module of a checkpoint."""
    return _PROJECTION.fullmatch(module) is not None


def input_names(module: str) -> tuple[str, str]:
    """The names of the two factors of a module that `has_names`.

    LiteRT-LM only matches names and sizes, so a fused projection of queries, keys and values goes under the queries'.
    """
    match = _PROJECTION.fullmatch(module)
    assert match
    layer = match[1]
    letter = match[2][0]
    return f"{FACTOR_PREFIX}{letter}_a_prime_weight_{layer}", f"{FACTOR_PREFIX}{letter}_b_prime_weight_{layer}"


def module_shapes(bundle: Bundle) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of each module that edge-lm's own runtime can adapt. Only `--lora-rank` gives any."""
    signatures = read_signatures(bundle, bundle.require(Kind.GRAPH, names.DECODER))
    adapted = signatures.get(names.ADAPTED + names.DECODE)
    inputs = adapted.inputs if adapted else {}
    modules = [name.removeprefix(names.LORA_DOWN) for name in inputs if name.startswith(names.LORA_DOWN)]
    return {
        module: (inputs[names.LORA_UP + module].shape[2], inputs[names.LORA_DOWN + module].shape[1])
        for module in modules
    }


def read_rank(bundle: Bundle) -> int | None:
    """The rank of the inputs that LiteRT-LM sees, or None if it sees none that edge-lm wrote."""
    section = bundle.require(Kind.GRAPH, names.DECODER)
    if names.ADAPTED + names.DECODE not in read_signatures(bundle, section):
        return None
    try:
        model = schema.Model.GetRootAs(bundle.stored(section))  # `read_signatures` shows only edge-lm's own model
        decode = model.SignatureDefs(0)
        graph = model.Subgraphs(decode.SubgraphIndex())
        for entry in each(decode, "Inputs"):
            if entry.Name().decode().startswith(f"{FACTOR_PREFIX}q_a_"):
                return int(graph.Tensors(entry.TensorIndex()).Shape(2))
    except FLATBUFFER_ERRORS as error:
        raise bundle.damaged(f"{section.label} section") from error
    return None
