"""The GPU backend: one LiteRT CompiledModel on the GPU delegate, and the tensors bound to it."""

import ctypes
import functools
import logging
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

from edge import cpu
from edge.backends import device, logs, native
from edge.backends.compilation import Compilation
from edge.backends.device import DeviceTensor
from edge.bundle import names
from edge.bundle.container import Bundle, Section
from edge.bundle.gpu import Needs, preferred_activations
from edge.bundle.litert_lm import cpu_problem
from edge.bundle.signatures import TensorInfo
from edge.errors import BackendError

GpuTensors = Mapping[str, NDArray[Any] | DeviceTensor]

_LOG = logging.getLogger("edge")
_FLAGS = {names.VISION_ENCODER: "--vision-backend", names.AUDIO_ENCODER: "--audio-backend"}
_PRECISIONS = {"fp16": 1, "fp32": 2}  # LiteRtDelegatePrecision
_BUFFERS = 1  # LiteRtDelegateBufferStorageType
# Tensors with these words in their names keep the kernels' own layout, so that no call converts them.
_RESIDENT = ["kv_cache_", "k_cache_", "v_cache_", "param_tensor", names.EAGLE_KEYS, names.EAGLE_VALUES]


class GpuSignature(Protocol):
    """An entry point of a graph, which need not lie in a bundle."""

    @property
    def index(self) -> int: ...
    @property
    def inputs(self) -> Mapping[str, TensorInfo]: ...
    @property
    def outputs(self) -> Mapping[str, TensorInfo]: ...


def compile_for_gpu(
    bundle: Bundle, section: Section, needs: Needs, activations: str | None, selected: Collection[str]
) -> "GpuModel":
    """Compile the `selected` signatures of a graph. Raises BackendError unless the GPU runs all of them."""
    task = f"cannot run the {section.label} of {bundle.path} on a GPU"
    cure = f"use {_FLAGS.get(section.name, '--backend')} cpu"
    complete = device.runtime().complete
    preferred = preferred_activations(section)
    if obstacle := _find_obstacle(needs, complete):
        raise BackendError(f"{task}: {obstacle} {cure}")
    options = delegate_options(activations or preferred, share_constants=complete and not needs.own_constants)
    lines: list[str] = []
    try:
        with logs.collect(lines):
            model = GpuModel(bundle.view(section), options, selected)
    except BackendError as error:
        cause = _diagnose(lines) or f"{error}, so"
        raise BackendError(f"{task}: {cause} {cure}") from error
    if activations == "fp16" and preferred != "fp16" and section.name == names.DECODER:
        _warn_of_overflow(bundle.path)
    return model


def _find_obstacle(needs: Needs, complete: bool) -> str | None:
    """Why the delegate would crash or be wrong on this graph, if it would. The advice is appended to this text."""
    if (problem := cpu_problem()) and not cpu.is_x86():  # on Arm, ai-edge-litert's accelerator is built alike
        return f"{problem}, so"
    if composite := needs.grouped_attention:
        cure = "Export with --use_sdpa_composite=False" if composite == "odml.sdpa_transposed" else "Use `edge convert`"
        return f"the delegate's {composite} errs on grouped heads. {cure}, or"
    if needs.added_mask:
        return "the delegate's odml.runtime_bmm errs where a mask is added to its scores, so"
    if needs.shared_constants and needs.own_constants:
        return "the delegate cannot look up both a float table and one in blocks, so"
    if (needs.composites or needs.shared_constants) and not complete:
        part = "composite ops" if needs.composites else "table in blocks"
        lead = ", so" if sys.platform == "win32" else ". Install edge-lm[gpu], or"
        return f"ai-edge-litert's delegate cannot take its {part}{lead}"
    return None


@functools.cache  # once, however often the graph is compiled
def _warn_of_overflow(path: Path) -> None:
    _LOG.warning("%s does not ask for fp16, and may be wrong in it: if it is, leave --activation-data-type out", path)


def delegate_options(activations: str, *, share_constants: bool) -> dict[str, Any]:
    return {
        "precision": _PRECISIONS[activations],
        "enable_constant_tensors_sharing": share_constants,
        "buffer_storage_type": _BUFFERS,  # with textures, some kernels fail to build
        "enable_infinite_float_capping": True,
        "hint_fully_delegated_to_single_delegate": True,  # or the CPU's kernels are prepared too, and may object
        "hint_waiting_for_completion": False,
        "external_tensor_patterns": _RESIDENT,
        "buffer_storage_tensor_patterns": _RESIDENT,
    }


def _diagnose(lines: Sequence[str]) -> str | None:
    """Find the cause of a failure in LiteRT's log. As with `_find_obstacle`, the advice is appended to this text."""
    log = "\n".join(lines)
    if refused := re.search(r"not supported by GPU delegate:\n(.+)", log):
        return f"the delegate lacks one of its ops ({refused[1].strip().rstrip('.')}), so"
    if re.search(r"No adapters found|Failed to (initialize|get or create).* environment", log):
        return "there is no usable GPU. Install its Vulkan, Metal or Direct3D driver, or"
    if failure := re.search(r"^(?:ERROR: (?:\[.*?\] )?|E\d{4} .*?\] )(.+)", log, re.MULTILINE):
        return f'LiteRT reports "{failure[1].strip()}", so'
    return None


class GpuBinding:
    """The tensors of one call. An array on the host gets a tensor on the device, and is copied at each run."""

    def __init__(self) -> None:
        self.tensors: list[DeviceTensor] = []
        self.handles: dict[str, list[ctypes.c_void_p]] = {"Input": [], "Output": []}
        self.copies: dict[str, list[tuple[NDArray[Any], DeviceTensor]]] = {"Input": [], "Output": []}


class GpuModel:
    """A graph that is compiled for the GPU.

    LiteRT is offered no other accelerator, so it refuses a graph of which the GPU cannot run every op.
    """

    def __init__(self, data: memoryview, options: Mapping[str, Any], selected: Collection[str]) -> None:
        self._library = device.runtime().library
        option_groups = {
            "gpu_options": options,
            "runtime_options_string": {"selected_signature_keys": sorted(selected)},
        }
        self._compilation = Compilation(self._library, native.GPU, data, option_groups, device.LOCK)
        self._compiled = self._compilation.handle
        self.close = self._compilation.close

    def bind(self, signature: GpuSignature, inputs: GpuTensors, outputs: GpuTensors) -> GpuBinding:
        binding = GpuBinding()
        for side, given, declared in (("Input", inputs, signature.inputs), ("Output", outputs, signature.outputs)):
            for index, key in enumerate(self._compilation.names(signature.index, side, declared)):
                tensor = given[key]
                shape = declared[key].shape
                if tensor.shape != shape:
                    raise BackendError(
                        f"a GPU cannot resize {key} from {list(shape)} to {list(tensor.shape)}: use --backend cpu"
                    )
                if side == "Input" and isinstance(tensor, DeviceTensor) and tensor is outputs.get(key):
                    binding.handles[side].append(ctypes.c_void_p())  # a kernel that updates in place has no input
                    continue
                if not isinstance(tensor, DeviceTensor):
                    array = tensor
                    tensor = DeviceTensor(shape, tensor.dtype.name)
                    binding.copies[side].append((array, tensor))
                binding.tensors.append(tensor)
                binding.handles[side].append(tensor.place(self._requirements(signature, side, index)))
        return binding

    def run(self, signature: GpuSignature, binding: GpuBinding) -> None:
        """Queue a call. Unless an output is an array on the host, this may return before the GPU has run it."""
        inputs = _handle_array(binding.handles["Input"])
        outputs = _handle_array(binding.handles["Output"])
        with device.LOCK:
            for array, tensor in binding.copies["Input"]:
                tensor.write(array)
            self._library.call(
                "RunCompiledModel", self._compiled, signature.index, len(inputs), inputs, len(outputs), outputs
            )
            device.note_call(binding.tensors)
            for array, tensor in binding.copies["Output"]:
                array[...] = tensor.read()

    def _requirements(self, signature: GpuSignature, side: str, index: int) -> ctypes.c_void_p:
        found = ctypes.c_void_p()
        self._library.call(
            f"GetCompiledModel{side}BufferRequirements", self._compiled, signature.index, index, ctypes.byref(found)
        )
        return found


def _handle_array(handles: Sequence[ctypes.c_void_p]) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(handles))(*handles)
