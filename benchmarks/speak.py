"""Chatterbox at full size with random weights, beside its makers' torch code. Run this on an idle machine.

It needs the reference that `make test-speech` installs in build/speech.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path

from harness import EDGE, ROOT, THREADS, Figures, in_a_process, medians, print_machine, print_table, run, scratch_home

WITH_REFERENCE = [ROOT, ROOT / "build/speech"]
TEXT = "The ferry leaves the harbour at seven, so we should be on the pier a little before that."
TOKENS = 150  # six seconds


def write(folder: str) -> None:
    """Write a full-size checkpoint with random weights, and a voice with the lengths of a real one."""
    from tests.speech import checkpoint, reference

    checkpoint.save(Path(folder), checkpoint.t3(full=True), reference.s3gen(full=True), checkpoint.voice(1, 150, 250))


def ours(folder: str, whole: bool) -> Figures:
    import edge
    from edge.speech.synthesizer import Synthesizer

    with edge.Engine(f"{folder}/model.litertlm", threads=THREADS) as engine:
        for count in (2, TOKENS):
            synthesizer = Synthesizer(engine._open(), engine._defaults.options, {"max_tokens": count, "seed": 0})
            started = time.perf_counter()
            if not whole:
                tokens = synthesizer._generate_tokens(TEXT, synthesizer.voice(None), 0.5, 0.5, (), 0)[0]
                figures = {"Tokens/s": len(tokens) / (time.perf_counter() - started)}
                continue
            speech = engine.speak(TEXT, max_tokens=count, seed=0)
            sound = speech.stats.encoder_s + speech.stats.flow_s + speech.stats.vocoder_s
            figures = chain(time.perf_counter() - started, sound, speech.seconds)
    return figures


def chain(total: float, sound: float, seconds: float) -> Figures:
    return {"Tokens, s": total - sound, "Sound, s": sound, "Real-time factor": total / seconds}


def theirs(folder: str, whole: bool) -> Figures:
    """Time the makers' code, loaded as their loader does. Weights are assigned, so its peak has no second copy."""
    import torch
    from chatterbox.models.s3gen import S3Gen
    from chatterbox.models.t3 import T3
    from chatterbox.models.tokenizers import EnTokenizer
    from chatterbox.tts import Conditionals
    from safetensors.torch import load_file

    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    t3 = T3().eval()
    s3gen = S3Gen().eval() if whole else None
    voice = Conditionals.load(f"{folder}/conds.pt")
    t3.load_state_dict(load_file(f"{folder}/t3_cfg.safetensors"), assign=True)
    if s3gen:
        s3gen.load_state_dict(load_file(f"{folder}/s3gen.safetensors"), assign=True)
    text = torch.tensor([[255, *EnTokenizer(f"{folder}/tokenizer.json").encode(TEXT), 0]] * 2)
    for count in (2, TOKENS):
        started = time.perf_counter()
        tokens = t3.inference(t3_cond=voice.t3, text_tokens=text, max_new_tokens=count, top_p=1.0)[0]
        written = time.perf_counter()
        figures = {"Tokens/s": len(tokens) / (written - started)}
        if s3gen:
            samples = s3gen.inference(speech_tokens=tokens[tokens < 6561], ref_dict=voice.gen)[0]
            ended = time.perf_counter()
            figures = chain(ended - started, ended - written, samples.numel() / 24_000)
    return figures


def measure(side: Callable[[str, bool], Figures], folder: Path, whole: bool) -> Figures:
    """Run one side in a process. Only theirs can import the reference, so ours loads no torch or watermarker."""
    done = in_a_process(side, folder, whole, path=[ROOT] if side is ours else WITH_REFERENCE)
    return done.result | {"Peak memory, MB": done.peak_mb}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with scratch_home() as folder:
        in_a_process(write, folder, path=WITH_REFERENCE)
        done = run(EDGE, "convert", folder, "-o", folder / "model.litertlm")
        size = (folder / "model.litertlm").stat().st_size
        run(EDGE, "speak", folder / "model.litertlm", "--text", "Hi", "--max-tokens", 2, "-o", folder / "warm.wav")
        print_machine()
        print(f"Converting took {done.seconds:.1f} s and {done.peak_mb:,.0f} MB, for a bundle of {size / 1e6:,.0f} MB")
        sides = {"edge-lm, int8": ours, "chatterbox-tts, float32": theirs}
        for title, whole in {"T3 alone": False, "The whole chain": True}.items():
            contestants = {name: functools.partial(measure, side, folder, whole) for name, side in sides.items()}
            print_table(title, medians(contestants, arguments.rounds))


if __name__ == "__main__":
    main()
