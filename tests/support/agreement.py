"""Chats in which a random model ends each reply itself, so that LiteRT-LM goes on in the same conversation."""

import itertools

import numpy as np

import edge
from edge.bundle.container import Bundle
from edge.bundle.metadata import read_metadata
from edge.executor import Executor
from tests.support.checkpoints import random_ids
from tests.support.litert_lm import in_litert_lm

DIGITS = "0123456789"


def short_reply(engine, alphabet=DIGITS, opening=""):
    """Options under which a reply is the `opening`, which is one token, and eight characters of the alphabet.

    No test's tokenizer merges those, so edge-lm reads such a reply again in the tokens that the model wrote.
    """
    stops = [stop for stop in read_metadata(Bundle(engine.path)).stop_tokens if isinstance(stop, int)]
    allowed = {*stops, *(engine.tokenize(f"?{character}")[-1] for character in alphabet)}
    allowed |= set(engine.tokenize(opening))
    first = r"\D" if opening else ""  # LiteRT-LM fails on a regex that demands white space
    return {"regex": f"{first}[{alphabet}]{{8}}", "suppress_tokens": set(range(engine.vocabulary_size)) - allowed}


def assert_same_chat(path, contents, *, alphabet=DIGITS, opening="", context=None, **settings):
    """Both runtimes give each reply alike, after the same number of tokens."""
    with edge.Engine(path, threads=1, context=context) as desktop, in_litert_lm(path, context=context) as phone:
        options = short_reply(desktop, alphabet, opening)
        ours = desktop.conversation(**settings)
        theirs = phone.conversation(**settings)
        for turn, content in enumerate(contents):
            expected = ours.send(content, **options)
            found = theirs.send(content, **options)
            assert (turn, found.text, found.finish_reason) == (turn, expected.text, "stop")
            assert theirs.position == ours.position
            assert bool(found.stats.cached_tokens) == bool(turn), "the conversation was opened again"


def logits_along(path, context, lengths):
    """Prefill that many tokens and decode two, in turn, until the context is full."""
    ids = iter(random_ids(context))
    found = []
    with edge.Engine(path, threads=1, context=context) as engine:
        executor = Executor(engine._model.decoder)
        for length in itertools.cycle(lengths):
            if len(executor.tokens) + length + 8 > context:
                break
            executor.prefill(list(itertools.islice(ids, length)))
            found += [executor.decode(next(ids)).copy() for _ in range(2)]
        found += [executor.decode(token).copy() for token in ids]
    return np.array(found)
