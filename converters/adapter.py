"""Converts a PEFT adapter to the file that LiteRT-LM loads beside a bundle. It refuses one that would apply in part."""

import json
import numbers
import os
from pathlib import Path

import numpy as np

from converters.chat import adapt_chat
from converters.respelling import plain_spellings
from converters.sources.lora import Lora
from converters.sources.tokenizer import SourceTokenizer
from edge.bundle import adapter_file, adapter_inputs, names
from edge.bundle.adapter_file import ADAPTER_FILE, AdapterFile, Factors
from edge.bundle.container import Bundle, Kind
from edge.bundle.litert_lm import litert_lm_support
from edge.bundle.metadata import Extras, read_metadata, read_tokenizer
from edge.bundle.signatures import read_signatures
from edge.bundle.tokenizing import native_tokenizer
from edge.errors import BundleError, CheckpointError, UsageError
from edge.storage.files import replacing, require_writable, user_path

_LARGEST_SCALE = 100  # as for `lora_scale` at run time
_SAMPLE_TEXT = "Hello, World! It's 12:30 in Zürich.\n\n    naïve_café(1024) # 你好 🙂"


def convert_adapter(
    bundle: str | os.PathLike[str],
    adapter: str | os.PathLike[str] | None,
    output: str | os.PathLike[str],
    *,
    lora_scale: float = 1.0,
) -> Path:
    """Write the file that an app gives LiteRT-LM as its `lora_path`, and return its path.

    Args:
        bundle: A bundle that was converted with `lora_rank`.
        adapter: A PEFT adapter's folder or Hub id. With None, the file gives a chat the base model.
        output: The file to write. It is replaced only when the new one is whole.
        lora_scale: The adapter's strength, which an app cannot change later.
    """
    is_number = isinstance(lora_scale, numbers.Real) and not isinstance(lora_scale, bool)
    if not (is_number and abs(lora_scale) <= _LARGEST_SCALE):
        raise UsageError(f"lora_scale must be a number from -{_LARGEST_SCALE} to {_LARGEST_SCALE}, not {lora_scale!r}")
    if adapter is not None:
        user_path("adapter", adapter)
    path = user_path("output", output)
    inputs = {"the bundle": bundle}
    base = Bundle(user_path("bundle", bundle))
    require_writable(path, ADAPTER_FILE, inputs)  # before any download
    if adapter is None:
        data = adapter_file.encode({}, _input_rank(base, "ADAPTER"))
    else:
        data = encode_adapter(base, Lora(adapter), os.fspath(adapter), lora_scale)
    with replacing(path, ADAPTER_FILE, inputs) as draft:
        draft.write_bytes(data)
    return path


def encode_adapter(bundle: Bundle, adapter: Lora | AdapterFile, name: str, scale: float) -> bytes:
    """The contents of the adapter's file for this bundle. `name` is the adapter's, for error messages."""
    rank = _input_rank(bundle, name)
    factors = adapter.factors(adapter_inputs.module_shapes(bundle))
    changed = {module: (down, up) for module, (down, up) in factors.items() if up.any()}
    _require_names(changed, name)
    _require_rank(changed, rank, name)
    if isinstance(adapter, Lora) and (what := _own_chat_setting(bundle, adapter)):
        problem = f"{name} has its own {what}, but LiteRT-LM would go on with the bundle's"
        raise CheckpointError(f"{problem}: {_merge_it(name)}")
    scaled = {module: (down * np.float32(scale), up) for module, (down, up) in changed.items()}
    return adapter_file.encode(scaled, rank)


def _merge_it(name: str) -> str:
    return f"merge it with `edge convert --lora {name}`"


def _input_rank(bundle: Bundle, name: str) -> int:
    """The rank of the bundle's inputs. Without those, LiteRT-LM would ignore an adapter and say nothing."""
    if problem := litert_lm_support(bundle, read_metadata(bundle)).problem:
        raise BundleError(f"{bundle.path} is not for LiteRT-LM, as {problem}: give adapters to the runtime edge")
    if rank := adapter_inputs.read_rank(bundle):
        return rank
    if adapter_inputs.module_shapes(bundle):
        problem = f"an earlier edge-lm made {bundle.path}, and LiteRT-LM would ignore an adapter for it"
    else:
        problem = f"{bundle.path} has no inputs for an adapter"
    raise UsageError(f"{problem}: convert the model again with --lora-rank, or take the adapter and {_merge_it(name)}")


def _require_names(factors: Factors, name: str) -> None:
    unnamed = {module.rpartition(".")[2] for module in factors if not adapter_inputs.has_names(module)}
    if unnamed:
        problem = f"{name} changes {', '.join(sorted(unnamed))}, but LiteRT-LM adapts only attention's projections"
        raise CheckpointError(f"{problem}: {_merge_it(name)}, or train only q_proj, k_proj, v_proj and o_proj")


def _require_rank(factors: Factors, limit: int, name: str) -> None:
    rank = max((len(up) for _, up in factors.values()), default=0)
    highest = adapter_inputs.RANKS[-1]
    if rank > highest:
        raise CheckpointError(f"{name} has rank {rank}, but LiteRT-LM takes up to {highest}: {_merge_it(name)}")
    if rank > limit:
        cure = f"{_merge_it(name)}, or convert the model again with --lora-rank {rank}"
        raise UsageError(f"{name} has rank {rank}, but this bundle takes up to {limit} in LiteRT-LM: {cure}")


def _own_chat_setting(bundle: Bundle, lora: Lora) -> str | None:
    """Name what merging the adapter would change besides the weights. Trainers often save a mere copy of these."""
    metadata = read_metadata(bundle)
    definition = read_tokenizer(bundle)
    decode = read_signatures(bundle, bundle.require(Kind.GRAPH, names.DECODER))[names.DECODE]
    vocabulary_size = decode.outputs[names.LOGITS].shape[-1]
    adapted, adapted_definition = adapt_chat(lora, metadata, definition, vocabulary_size)
    if adapted.extras.source_template != metadata.extras.source_template:
        return "chat template"
    if adapted_definition != definition and not _tokenize_alike(adapted_definition, definition):
        return "tokenizer"
    if _written_tokens(adapted.extras) != _written_tokens(metadata.extras):
        return "special tokens"
    if not set(adapted.stop_tokens) <= set(metadata.stop_tokens):
        return "end token"
    return None


def _written_tokens(extras: Extras) -> dict[str, str]:
    """The named tokens that the template writes. Trainers often set a `pad_token`, which no prompt has."""
    template = extras.source_template or ""
    return {name: text for name, text in extras.template_tokens.items() if name in template}


def _tokenize_alike(first: str, second: str) -> bool:
    """Whether two tokenizer.json have the same tokens, and cut a text alike. Saving one again respells its steps."""

    def behaviour(source: str) -> tuple[object, ...]:
        definition = json.loads(source)
        added = SourceTokenizer(definition, {}).added_ids
        sample_ids = native_tokenizer(source).encode(_SAMPLE_TEXT, add_special_tokens=False).ids
        return plain_spellings(definition), added, sample_ids

    return behaviour(first) == behaviour(second)
