"""A SentencePiece model, behind the interface of a tokenizer.json."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

from edge.bundle.tokenizing import unmarked
from edge.text.tokenizer import Tokenizer

_ModelProto: Any = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]
_PieceProto = _ModelProto.SentencePiece
_SPECIAL = (_PieceProto.CONTROL, _PieceProto.UNKNOWN)


class _AddedToken(NamedTuple):
    content: str
    special: bool


class SentencePieceTokenizer(Tokenizer):
    """A `Tokenizer` for a serialized SentencePiece model.

    SentencePiece finds its user-defined pieces in a text, but never a control piece, so texts are cut at those.
    """

    def __init__(self, model: bytes) -> None:
        self._native = SentencePieceProcessor()
        self._native.load_from_serialized_proto(model)  # the constructor would pass over an empty one
        self.source = model
        self._size = self._native.get_piece_size()
        proto = _ModelProto.FromString(model)
        self._dummy_prefix = proto.normalizer_spec.add_dummy_prefix
        self.added_tokens = {
            index: _AddedToken(piece.piece, piece.type in _SPECIAL)
            for index, piece in enumerate(proto.pieces)
            if piece.type in (*_SPECIAL, _PieceProto.USER_DEFINED)
        }
        self.start_ids = []
        controls = sorted(self.special_texts, key=len, reverse=True)
        self._controls = re.compile(f"({'|'.join(map(re.escape, controls))})")

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(self._controls.split(text)):
            is_control = index % 2
            ids += [self._native.piece_to_id(part)] if is_control else self._native.encode(part)
        return ids

    def _decode(self, ids: list[int]) -> str:
        text = b"".join(self._bytes(token) for token in ids if token < self._size).decode(errors="replace")
        return text.removeprefix(" ") if self._dummy_prefix else text

    def _bytes(self, token: int) -> bytes:
        piece: str = self._native.id_to_piece(token)
        return bytes.fromhex(piece[3:-1]) if self._native.is_byte(token) else unmarked(piece).encode()

    def id_of(self, token: int | str) -> int | None:
        if isinstance(token, int):
            return token
        found: int = self._native.piece_to_id(token)
        return found if self.spelling(found) == token else None

    def spelling(self, token_id: int) -> str | None:
        return str(self._native.id_to_piece(token_id)) if 0 <= token_id < self._size else None

    def with_aliases(self, aliases: Mapping[str, str], extra: str) -> Tokenizer:
        proto = _ModelProto.FromString(self.source)
        for index, token in self.added_tokens.items():
            proto.pieces[index].piece = aliases.get(token.content, token.content)
        proto.pieces.add(piece=extra, type=_PieceProto.USER_DEFINED)
        return SentencePieceTokenizer(proto.SerializeToString())
