"""Voices, which are pickles."""

import torch

from edge.bundle.media import SynthesisConfig
from edge.bundle.voice import read_voice
from tests.fuzz.damage import damaged


def prepare(folder):
    tokens, settings = torch.arange(4)[None], SynthesisConfig(1, 0, 9, 9, 6561, 4100, 34, 8, 6, 5)
    own = {"speaker_emb": torch.ones(1, 8), "cond_prompt_speech_tokens": tokens, "clap_emb": None}
    flow = {"prompt_token": tokens, "prompt_feat": torch.ones(1, 8, 5), "embedding": torch.ones(1, 6)}
    torch.save({"t3": own, "gen": flow}, sample := folder / "conds.pt")
    read_voice(sample, settings)
    data = sample.read_bytes()

    def attempt(random):
        (path := folder / "damaged.pt").write_bytes(damaged(data, random, [range(800), range(len(data))]))
        read_voice(path, settings)

    return attempt
