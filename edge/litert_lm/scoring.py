"""The log-probabilities of given tokens, from LiteRT-LM's `run_text_scoring`.

LiteRT-LM 0.18 begins to score one position too early: it writes the prompt's last token over the one before it, which
the model then never sees. So a filler is put there for it to lose.
"""

import math
import weakref

from edge.litert_lm.model import LiteRtLmModel
from edge.lora import AdapterSource

_LOSING_FILLERS = weakref.WeakSet[LiteRtLmModel]()  # the models that have been tried


class Unscorable(Exception):
    """An answer that cannot be scored rightly. The message says why."""


def litert_lm_logprobs(
    model: LiteRtLmModel, prompt: list[int], answer: list[int], lora: AdapterSource | None
) -> list[float]:
    """Score each token of `answer` after `prompt`.

    LiteRT-LM takes a text to prefill and a text to score, which must come to these very tokens. Some tokenizers put a
    space before each text. The second text then begins earlier, at an added token.
    """
    if model.metadata.is_recurrent:
        raise Unscorable("LiteRT-LM goes back a token to score, which a model with recurrent layers cannot")
    text = model.text
    text.check_fits(len(prompt) + len(answer), replying=True)
    filler = _filler(model)
    if prompt[0] == text.start_token:  # LiteRT-LM adds it
        prompt = prompt[1:]
    ids = prompt + answer
    added = [index for index, token in enumerate(prompt) if token in text.tokenizer.added_tokens]
    for split in filter(None, [len(prompt), *reversed(added)]):
        prefilled = [*ids[: split - 1], filler, ids[split - 1]]
        scored = ids[split:]
        first = text.tokenizer.decode(prefilled, keep_special=True)
        second = text.tokenizer.decode(scored, keep_special=True)
        if "\0" not in first + second and model.tokenize(first) == prefilled and model.tokenize(second) == scored:
            return _score(model, first, second, lora)[-len(answer) :]
    raise Unscorable("LiteRT-LM scores a text and not its tokens, and would split this one into other tokens")


def _filler(model: LiteRtLmModel) -> int:
    """A token that merges with no text, once it is seen that this LiteRT-LM and this bundle do lose it."""
    tokenizer = model.text.tokenizer
    filler = min(model.text.end_tokens & tokenizer.added_tokens.keys(), default=None)
    if filler is None:
        raise Unscorable("scoring in LiteRT-LM needs an end token that is a special token")
    if model not in _LOSING_FILLERS:
        spelling = tokenizer.decode([filler], keep_special=True)
        one, other = (_score(model, f"{spelling}{digit}{spelling}", spelling)[0] for digit in "17")
        if not math.isclose(one, other, abs_tol=1e-5):
            raise Unscorable("LiteRT-LM scores this bundle in a way that edge-lm cannot correct")
        _LOSING_FILLERS.add(model)
    return filler


def _score(model: LiteRtLmModel, text: str, continuation: str, lora: AdapterSource | None = None) -> list[float]:
    adapter = model.adapters.get(lora, 1)
    lora_path = adapter.path if adapter else None
    scored = model.process_for_new_chat().call("score", text=text, continuation=continuation, lora_path=lora_path)
    return list(scored["logprobs"])
