"""Loads a bundle's tokenizer, of whichever kind it is."""

from edge.bundle.container import Bundle, Kind
from edge.bundle.metadata import read_tokenizer
from edge.bundle.tokenizing import tokenizer_faults
from edge.text.tokenizer import Tokenizer


def load_tokenizer(bundle: Bundle) -> Tokenizer:
    if section := bundle.find(Kind.SENTENCEPIECE):
        from edge.text.spm import SentencePieceTokenizer

        try:
            return SentencePieceTokenizer(bytes(bundle.view(section)))
        except (RuntimeError, ValueError) as error:
            raise bundle.damaged(f"{section.label} section") from error
    source = read_tokenizer(bundle)
    with tokenizer_faults(lambda reason: bundle.damaged("tokenizer section", reason)):
        return Tokenizer(source)
