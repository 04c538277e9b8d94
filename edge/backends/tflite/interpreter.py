"""One TFLite Interpreter, from ai-edge-litert or else from tflite-runtime, and the arrays bound to it.

The Interpreter owns its tensors, so arrays are copied in and out. A KV cache is copied in only when another binding has
run since, or after `forget`. Otherwise just the positions that a call wrote are copied, to the array and to the input.

It calls the wrapper behind the Interpreter class, as that class's signature runner does. The runner itself copies every
input and output whole, and the class's other methods reach only the first signature.
"""

import contextlib
import functools
import importlib
import importlib.util
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from edge.backends import native
from edge.backends.memory import Arrays
from edge.backends.tflite.extraction import START, UPDATE, extract_graph
from edge.bundle.container import Bundle, Section
from edge.bundle.signatures import SignatureInfo, read_signatures
from edge.errors import BackendError


def is_legacy() -> bool:
    """Whether the Interpreter is tflite-runtime's."""
    return importlib.util.find_spec("ai_edge_litert") is None


@functools.cache
def _runtime() -> Any:
    if not is_legacy():
        return importlib.import_module("ai_edge_litert.interpreter")
    if importlib.util.find_spec("tflite_runtime") and int(np.__version__.split(".")[0]) > 1:
        raise BackendError(f'tflite-runtime cannot use NumPy {np.__version__}: pip install "numpy<2"')
    try:
        return importlib.import_module("tflite_runtime.interpreter")
    except ImportError as error:
        raise BackendError(f"cannot use tflite-runtime ({error}): install it, or ai-edge-litert") from error


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    """Raise the Interpreter's errors as BackendError."""
    try:
        yield
    except (ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        cure = " With tflite-runtime, use a bundle from `edge convert`" if is_legacy() else ""
        raise BackendError(f"the Interpreter failed: {reason}{cure}") from error


class InterpreterBinding:
    """The arrays of one call, each with the index of its tensor in the signature's subgraph."""

    def __init__(self, subgraph: int, tensors: Mapping[str, Mapping[str, int]], inputs: Arrays, outputs: Arrays):
        input_indices = tensors["inputs"]
        output_indices = tensors["outputs"]
        self.subgraph = subgraph
        self.shapes = {input_indices[name]: array.shape for name, array in inputs.items()}
        self.outputs = {output_indices[name]: array for name, array in outputs.items() if name in output_indices}
        # For each output that the graph gives as a change to an input: that input, the slice, its start, the array.
        self.updates = [
            (input_indices[name], output_indices[name + UPDATE], output_indices[name + START], array)
            for name, array in outputs.items()
            if name not in output_indices
        ]
        in_place = {name for name, array in outputs.items() if name not in output_indices and array is inputs[name]}
        self.states = {input_indices[name]: inputs[name] for name in in_place}
        self.inputs = {input_indices[name]: array for name, array in inputs.items() if name not in in_place}


class InterpretedModel:
    """A graph on the Interpreter, with the interface of CompiledModel. A signature gets its memory at its first run."""

    def __init__(self, bundle: Bundle, section: Section, threads: int) -> None:
        runtime = _runtime()
        model = extract_graph(bundle, section, legacy=is_legacy())
        options: dict[str, Any] = (
            {"model_path": native.encode_path(model)} if isinstance(model, Path) else {"model_content": model}
        )
        if is_legacy():
            # Its XNNPACK has no int8 weights with float activations, and packs float ones anew for each shape.
            options["experimental_op_resolver_type"] = runtime.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        else:
            options["experimental_default_delegate_latest_features"] = True
        with _translate_errors():
            self._interpreter = runtime.Interpreter(num_threads=threads, **options)
        self._native = self._interpreter._interpreter
        self._signatures = self._native.GetSignatureDefs()
        self._names = list(read_signatures(bundle, section))
        self._shapes: dict[int, dict[int, tuple[int, ...]]] = {}
        # The binding whose states the Interpreter already holds, so that they need not be copied in.
        self._mirrored: weakref.ref[InterpreterBinding] | None = None

    def bind(self, signature: SignatureInfo, inputs: Arrays, outputs: Arrays) -> InterpreterBinding:
        name = self._names[signature.index]
        return InterpreterBinding(
            self._native.GetSubgraphIndexFromSignature(name), self._signatures[name], inputs, outputs
        )

    def run(self, signature: SignatureInfo, binding: InterpreterBinding) -> None:
        """Run a signature. It is resized first if it last ran on other shapes."""
        mirrored = self._mirrored() if self._mirrored else None
        self._mirrored = None  # until the run has succeeded
        self._resize(binding)
        to_copy = binding.inputs if mirrored is binding else {**binding.inputs, **binding.states}
        with _translate_errors():
            for index, array in to_copy.items():
                self._native.SetTensor(index, array, binding.subgraph)
            self._native.Invoke(binding.subgraph)
            self._copy_outputs(binding)
        self._mirrored = weakref.ref(binding)

    def forget(self) -> None:
        """Call this after writing to an array that is bound as both input and output."""
        self._mirrored = None

    def close(self) -> None:
        self._native = self._interpreter = None

    def _resize(self, binding: InterpreterBinding) -> None:
        if self._shapes.get(binding.subgraph) == binding.shapes:
            return
        self._shapes.pop(binding.subgraph, None)
        with _translate_errors():
            for index, shape in binding.shapes.items():
                self._native.ResizeInputTensor(index, np.array(shape, np.int32), False, binding.subgraph)
            self._native.AllocateTensors(binding.subgraph)
        self._shapes[binding.subgraph] = binding.shapes

    def _copy_outputs(self, binding: InterpreterBinding) -> None:
        def view(index: int) -> Any:
            return self._native.tensor(self._native, index, binding.subgraph)

        for index, array in binding.outputs.items():
            if view(index).size:  # a prefill's logits come from a last row that patching its width may cut off
                array[...] = view(index).reshape(array.shape)
        for source, update, start, array in binding.updates:
            values = view(update)
            # The op moves a slice that would not fit back inside.
            corner = np.clip(view(start), 0, np.subtract(array.shape, values.shape)).tolist()
            place = tuple(slice(first, first + size) for first, size in zip(corner, values.shape, strict=True))
            if source in binding.states:
                view(source)[place] = values
            else:
                array[...] = binding.inputs[source]
            array[place] = values
