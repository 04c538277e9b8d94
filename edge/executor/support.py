"""Finds why a graph from another converter cannot run here, before any native code sees it."""

from edge.bundle import names
from edge.bundle.container import Bundle, Kind, Section
from edge.bundle.gpu import EDGE_LM_BACKEND, allowed_backends
from edge.bundle.tflite import each, reading
from edge.errors import BundleError

_NPU_OP = "DISPATCH_OP"
_REGISTERED = {"moe"}  # the custom ops that LiteRT has kernels for
_OTHER_EXECUTORS = {"tf_lite_aux": "an NPU", "tf_lite_artisan_text_decoder": "LiteRT-LM's hand-written GPU kernels"}
_CURE = "convert its checkpoint with `edge convert`"


def require_support(bundle: Bundle, name: str, backend: str) -> None:
    """Raise BundleError if the bundle's graph of this name cannot run on the backend."""
    if name == names.DECODER:
        for other, target in _OTHER_EXECUTORS.items():
            if bundle.find(Kind.GRAPH, other):
                raise BundleError(f"edge-lm cannot run {bundle.path}: it was built for {target}, so {_CURE}")
    section = bundle.require(Kind.GRAPH, name)
    device = "gpu" if backend == "gpu" else "cpu"
    if problem := _problem(bundle, section, device):
        raise BundleError(f"edge-lm cannot run {bundle.path}: its {section.label} {problem}")


def _problem(bundle: Bundle, section: Section, device: str) -> str | None:
    allowed = allowed_backends(section)
    if device not in allowed and EDGE_LM_BACKEND not in allowed:
        cure = f"choose that backend, or {_CURE}" if {"cpu", "gpu"} & set(allowed) else _CURE
        return f"is only for the {' or '.join(allowed)} backend: {cure}"
    custom = sorted(_custom_ops(bundle, section) - _REGISTERED)
    if _NPU_OP in custom:
        return f"was compiled for an NPU: {_CURE}"
    if custom:
        return f"has the custom op {custom[0]}, for which LiteRT has no kernel: export it without"
    return None


def _custom_ops(bundle: Bundle, section: Section) -> set[str]:
    with reading(bundle, section) as model:
        custom_codes = [code.CustomCode() for code in each(model, "OperatorCodes")]
        return {name.decode() for name in custom_codes if name}
