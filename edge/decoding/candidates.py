"""Advances several replies to one prompt in step, so that each call of the model serves them all."""

import dataclasses
import time
from collections.abc import Sequence

from edge.decoding.logits import Branches
from edge.decoding.results import Reply
from edge.decoding.stream import Stream


def in_step(branches: Branches, streams: Sequence[Stream]) -> list[Reply]:
    """All get the first one's figures for the prompt, and a rate that counts the wait for the others."""
    ended: dict[int, float] = {}
    began = 0.0
    while len(ended) < len(streams):
        for row, stream in enumerate(streams):
            if row not in ended:
                token = branches.next_tokens[row] = next((p.token_ids[0] for p in stream if p.token_ids), None)
                if token is None:
                    ended[row] = time.perf_counter()
        began = began or time.perf_counter()
    replies = []
    for row, reply in enumerate(stream.reply for stream in streams):
        steps, sampling_s = reply.stats.decode_tokens, reply.stats.sampling_s
        rate = steps / (ended[row] - began) if steps else 0.0
        stats = dataclasses.replace(
            streams[0].reply.stats, decode_tokens=steps, decode_tok_s=rate, sampling_s=sampling_s
        )
        stats = dataclasses.replace(stats, constraint_s=reply.stats.constraint_s)
        replies.append(dataclasses.replace(reply, stats=stats))
    return replies
