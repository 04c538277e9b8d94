"""Builds, from a GGUF file's vocabulary, the tokenizer.json that gives llama.cpp's ids."""

from typing import Any

from gguf import TokenType

from converters.sources.config import Config
from converters.sources.gguf.pre_tokenizers import PRE_TOKENIZERS
from edge.bundle.tokenizing import SPACE_MARK
from edge.errors import CheckpointError

Json = dict[str, Any]

_NAMED_IDS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # unless the file gives others
# A file has room for few end tokens, so llama.cpp also knows them by their spellings.
_ENDS = (
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>",
    "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<end_of_utterance>",
    "<\uff5cend▁of▁sentence\uff5c>",
)  # fmt: skip
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


class GgufTokenizer:
    """`keys` are those under `tokenizer.ggml`. `model_name` is the file's `general.name`, and `source` names it."""

    def __init__(self, keys: Config, model_name: str, source: str) -> None:
        self._keys = keys
        self._source = source
        self._kind = keys.choice("model", ["gpt2", "llama", "gemma4"])
        self._is_phi3 = any(name in model_name.lower() for name in ("phi-3", "phi3"))
        self.tokens = [text or f"[EMPTY_{index}]" for index, text in enumerate(self._list("tokens", str))]
        self._ids = {text: index for index, text in enumerate(self.tokens)}
        if len(self._ids) < len(self.tokens):
            raise CheckpointError(f"{source} has a token twice in its vocabulary: download it again")
        self._types = self._per_token("token_type", TokenType.NORMAL)
        self._rule = PRE_TOKENIZERS[self._pre_tokenizer_name()] if self._kind == "gpt2" else None
        adds_by_default = self._rule.adds_start_token if self._rule else True
        adds_start_token = keys.get("add_bos_token", bool, adds_by_default) or self._kind == "gemma4"
        self.named_tokens = {name: text for name, key in _NAMED_IDS.items() if (text := self._named(key))}
        self.start_token = self.named_tokens.get("bos_token") if adds_start_token else None
        keys.expect(add_eos_token=False, add_sep_token=False, remove_extra_whitespaces=False)
        keys.ignore("pre", "scores", "clean_spaces", "token_type_count")
        keys.ignore("normalizer.nfc")  # llama.cpp heeds it only in a unigram tokenizer
        if self._kind == "llama":
            keys.ignore("metaspace.prepend_scheme")  # there llama.cpp goes by add_space_prefix alone
        else:
            keys.expect(**{"metaspace.prepend_scheme": "never"})
        self.suppressed_ids = keys.get("suppress_tokens", list, [])

    def end_ids(self) -> list[int]:
        named = [self._named(key) for key in ("eos", "eot", "eom")]
        ends = {self._ids[text] for text in [*named, *_ENDS] if text in self._ids}
        closing = self._ids.get("</s>")
        if closing is not None and self._types[closing] == TokenType.CONTROL:  # in some vocabularies it is HTML
            ends.add(closing)
        return sorted(ends)

    def definition(self) -> Json:
        """The contents of tokenizer.json."""
        model = {"type": "BPE", "vocab": self._ids, "byte_fallback": self._rule is None}
        if self._kind == "llama":
            model["merges"] = self._merges_by_score()
        else:
            model["merges"] = [_split_merge(merge) for merge in self._list("merges", str)]
        if self._rule:
            model["ignore_merges"] = self._rule.ignores_merges
        steps = self._byte_level_steps(self._rule.patterns) if self._rule else self._sentencepiece_steps()
        added = {"added_tokens": self._added_tokens(), "post_processor": self._post_processor()}
        return {"version": "1.0", **added, **steps, "model": model}

    def _pre_tokenizer_name(self) -> str:
        if "pre" not in self._keys:
            cure = "use a file from a newer llama.cpp, or the original checkpoint"
            raise CheckpointError(f"{self._source} lacks tokenizer.ggml.pre, so its ids would be wrong: {cure}")
        name = self._keys.get("pre", str)
        if name not in PRE_TOKENIZERS:
            known = ", ".join(sorted(PRE_TOKENIZERS))
            raise self._keys.refuse("pre", f"edge-lm knows only {known}: convert the original checkpoint")
        return name

    def _list(self, key: str, kind: type) -> list[Any]:
        items = self._keys.get(key, list)
        if items and type(items[0]) is not kind:  # a GGUF list has one type
            raise CheckpointError(f"{self._source} has a tokenizer.ggml.{key} of the wrong type: download it again")
        return items

    def _per_token(self, key: str, default: float) -> list[float]:
        values = self._keys.get(key, list, [default] * len(self.tokens))
        if len(values) != len(self.tokens) or not values or isinstance(values[0], str):
            problem = f"tokenizer.ggml.{key} does not have a number for each token"
            raise CheckpointError(f"in {self._source}, {problem}: download it again")
        return values

    def _named(self, name: str) -> str | None:
        """The spelling of a token that a key such as `bos_token_id` gives. As in llama.cpp, a wrong id is none."""
        default = _SENTENCEPIECE_IDS.get(name, -1) if self._kind == "llama" else -1
        token = self._keys.get(f"{name}_token_id", int, default)
        return self.tokens[token] if 0 <= token < len(self.tokens) else None

    def _added_tokens(self) -> list[Json]:
        """The tokens that are found in a text before it is cut up. Phi-3's also take the spaces that follow them."""
        added = []
        for token, (text, kind) in enumerate(zip(self.tokens, self._types, strict=True)):
            is_special = kind in (TokenType.CONTROL, TokenType.UNKNOWN) or text in _ENDS
            if is_special or kind == TokenType.USER_DEFINED or (text == "</s>" and self._kind != "gemma4"):
                strips = self._is_phi3 and text not in _PHI3_UNSTRIPPED
                flags = {"single_word": False, "lstrip": False, "rstrip": strips, "normalized": False}
                added.append({"id": token, "content": text, **flags, "special": is_special})
        return added

    def _post_processor(self) -> Json | None:
        text = self.start_token
        if text is None:
            return None
        start = {"SpecialToken": {"id": text, "type_id": 0}}
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        return {
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, start, second],
            "special_tokens": {text: {"id": text, "ids": [self._ids[text]], "tokens": [text]}},
        }

    def _byte_level_steps(self, patterns: tuple[str, ...]) -> Json:
        self._keys.expect(add_space_prefix=False)
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        return {
            "normalizer": None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*map(_split, patterns), to_bytes]},
            "decoder": to_bytes,
        }

    def _sentencepiece_steps(self) -> Json:
        """Spaces become marks, and a character that is no token becomes its bytes."""
        normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}]
        decoders: list[Json] = [{"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "}]
        decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._kind == "gemma4":
            self._keys.expect(add_space_prefix=False)
        elif self._keys.get("add_space_prefix", bool, True):  # before the text, and after each added token
            normalizers.insert(0, {"type": "Prepend", "prepend": SPACE_MARK})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": _split(r"\n+") if self._kind == "gemma4" else None,
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece has no merges: it joins the two neighbours that make the token with the highest score.

        So each way to cut a token in two is a merge. Of equal scores it takes the leftmost, by which a run of spaces
        grows from its start. Merges do the same if the longer left part comes first.
        """
        self._keys.ignore("merges")
        ranked = []
        for text, kind, score in zip(self.tokens, self._types, self._scores(), strict=True):
            if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.BYTE):
                continue
            for cut in range(1, len(text)):
                if text[:cut] in self._ids and text[cut:] in self._ids:
                    ranked.append((-score, -cut, text[:cut], text[cut:]))
        return [(left, right) for _, _, left, right in sorted(ranked)]

    def _scores(self) -> list[float]:
        """A file that was made without a tokenizer.model has one score for all tokens, but still has their order.

        SentencePiece numbers them from the highest score down. Only runs of spaces, which it joins last, come early.
        """
        scores = self._per_token("scores", 0.0)
        if len(set(scores)) > 1:
            return scores
        return [-index if text.strip(SPACE_MARK) else -len(self.tokens) for index, text in enumerate(self.tokens)]


def _split(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _split_merge(merge: str) -> tuple[str, str]:
    """A space parts the two tokens, of which the first may itself begin with one."""
    left, _, right = merge[1:].partition(" ")
    return merge[:1] + left, right
