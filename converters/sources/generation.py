"""A checkpoint's generation_config.json, as the bundle's default generation options.

Every setting with which transformers' `generate` would give another reply is either carried over or refused.
"""

import math
from collections.abc import Collection
from typing import Any

from converters.sources.checkpoint import Checkpoint
from converters.sources.config import Config
from edge.errors import CheckpointError

_FILE = "generation_config.json"
_TOP_K = 50  # transformers' default
_LONGEST_NGRAM = 256  # the most that the runtime takes
_MAX_LENGTH = 20  # transformers' default, which its older versions also wrote into config.json

# Settings that change a reply and that edge-lm does not implement, each with the value at which it does nothing.
UNSUPPORTED: dict[str, Any] = {
    "assistant_ensemble_weight": None,
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "min_length": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}


class GenerationConfig(Config):
    """The settings that `generate` would use, without the `ignored` keys.

    As in transformers, config.json has a say only if there is no generation_config.json.
    """

    def __init__(self, checkpoint: Checkpoint, ignored: Collection[str] = ()) -> None:
        if checkpoint.text(_FILE) is not None:
            file = _FILE
            values = checkpoint.json(file)
        else:
            file = "config.json"
            values = _from_model_config(checkpoint.json(file))
        self.values = {key: value for key, value in values.items() if key not in ignored}
        super().__init__(self.values, f"{checkpoint.name}/{file}")

    def unsupported(self, key: str, reason: str) -> CheckpointError:
        """The error for a setting that would change replies. It says how to convert without the setting."""
        return self.refuse(key, f"{reason}: to do without it, use `edge convert --ignore-setting {key}`")


def _from_model_config(config: dict[str, Any]) -> dict[str, Any]:
    """The generation settings in a config.json. Those at the top override those of `text_config`."""
    text_config = config.get("text_config")
    values = dict(text_config) if isinstance(text_config, dict) else {}
    values |= {key: value for key, value in config.items() if value is not None}
    if values.get("max_length") == _MAX_LENGTH:
        del values["max_length"]
    return values


def default_options(
    config: GenerationConfig, vocabulary_size: int, end_tokens: Collection[int | str]
) -> dict[str, Any]:
    """The settings as generation options, in the form that JSON stores. Raises for one that cannot be carried over."""
    _refuse_unsupported(config)
    optional = {
        "max_tokens": config.optional_size("max_new_tokens"),
        "max_length": config.optional_size("max_length"),
        "min_tokens": _count(config, "min_new_tokens"),
        "no_repeat_ngram_size": _ngram_size(config),
        "stop": _stop_strings(config),
        "suppress_tokens": _suppressed_tokens(config, vocabulary_size, end_tokens),
        "begin_suppress_tokens": _token_ids(config, "begin_suppress_tokens", vocabulary_size),
        "logit_bias": _biases(config, vocabulary_size),
    }
    return _sampling(config) | {name: value for name, value in optional.items() if value}


def _refuse_unsupported(config: GenerationConfig) -> None:
    for key, neutral in UNSUPPORTED.items():
        if key == "min_length" and config.values.get(key) == 1:  # every prompt has as many tokens
            continue
        if config.values.get(key) not in (neutral, None, [], {}):
            raise config.unsupported(key, "edge-lm does not implement that")
    if config.values.get("cache_implementation") == "quantized":
        raise config.unsupported("cache_implementation", "edge-lm's KV cache is not quantised")


def _sampling(config: GenerationConfig) -> dict[str, float]:
    """The sampling options, which are greedy unless `do_sample` is set.

    The filters are kept in any case, for a caller who gives a temperature.
    """
    sampling = {"temperature": 0.0, "repetition_penalty": config.positive("repetition_penalty", 1.0)}
    samples = config.get("do_sample", bool, False)
    if samples:
        sampling["temperature"] = config.get("temperature", float, 1.0)
    for name, default in {"top_k": _TOP_K, "top_p": 1.0, "min_p": 0.0}.items():
        if samples or name in config:
            sampling[name] = config.get(name, type(default), default)
    if sampling.get("top_k") == -1:  # how vLLM spells "off"
        sampling["top_k"] = 0
    for name, value in sampling.items():
        if not 0 <= value < 1 << 31 or (name.endswith("_p") and value > 1):
            raise config.refuse(name, "that is out of range")
    return sampling


def _count(config: GenerationConfig, key: str) -> int:
    return max(config.get(key, int, 0), 0)


def _ngram_size(config: GenerationConfig) -> int:
    size = _count(config, "no_repeat_ngram_size")
    if size > _LONGEST_NGRAM:
        raise config.unsupported("no_repeat_ngram_size", f"it should be at most {_LONGEST_NGRAM}")
    return size


def _stop_strings(config: GenerationConfig) -> list[str]:
    value = config.values.get("stop_strings") or []
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list) or not all(isinstance(text, str) and text for text in texts):
        raise config.refuse("stop_strings", "it should be a list of strings, none of them empty")
    return texts


def _token_ids(config: GenerationConfig, key: str, vocabulary_size: int) -> list[int]:
    """A list of token ids. As in transformers, an id that the model lacks has no effect."""
    ids = config.get(key, list, [])
    if not all(type(token) is int for token in ids):
        raise config.refuse(key, "it should be a list of token ids")
    return [token for token in ids if 0 <= token < vocabulary_size]


def _suppressed_tokens(config: GenerationConfig, vocabulary_size: int, end_tokens: Collection[int | str]) -> list[int]:
    words = config.get("bad_words_ids", list, [])
    bad = {_single_token(config, "bad_words_ids", word, vocabulary_size) for word in words}
    bad.difference_update(end_tokens)  # transformers lets a reply end, whatever the bad words are
    return sorted(bad.union(_token_ids(config, "suppress_tokens", vocabulary_size)))


def _biases(config: GenerationConfig, vocabulary_size: int) -> dict[str, float]:
    biases = {}
    for entry in config.get("sequence_bias", list, []):
        if not isinstance(entry, list) or len(entry) != 2 or type(entry[1]) not in (int, float):
            raise config.refuse("sequence_bias", "it should be a list of pairs, each of token ids and a number")
        if math.isnan(entry[1]) or entry[1] == math.inf:
            raise config.refuse("sequence_bias", "each bias should be a finite number or -Infinity")
        token = _single_token(config, "sequence_bias", entry[0], vocabulary_size)
        biases[str(token)] = float(entry[1])
    return biases


def _single_token(config: GenerationConfig, key: str, ids: object, vocabulary_size: int) -> int:
    if not isinstance(ids, list) or not all(type(token) is int and 0 <= token < vocabulary_size for token in ids):
        raise config.refuse(key, f"{ids!r} should be a list of the model's token ids")
    if len(ids) != 1:
        raise config.unsupported(key, "edge-lm implements that for single tokens only")
    return int(ids[0])
