"""Chatterbox at full size with random weights, beside its makers' torch code. Run this on an idle machine.

It needs the reference that `make test-speech` installs in build/speech.
"""

import argparse
import functools
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from harness import EDGE, THREADS, Figures, medians, print_machine, print_table, run

ROOT = Path(__file__).parents[1]
TEXT = "The ferry leaves the harbour at seven, so we should be on the pier a little before that."
TOKENS = 150  # six seconds


def write(folder: Path) -> Figures:
    """The voice has the lengths of a real one."""
    from tests.speech import checkpoint, reference

    checkpoint.save(folder, checkpoint.t3(full=True), reference.s3gen(full=True), checkpoint.voice(1, 150, 250))
    return {}


def ours(folder: Path, *, whole: bool) -> Figures:
    import edge
    from edge.speech.speaker import Speaker

    with edge.Engine(folder / "model.litertlm", threads=THREADS) as engine:
        for count in (2, TOKENS):
            speaker = Speaker(engine._open(), engine._options, {"max_tokens": count, "seed": 0})
            started = time.perf_counter()
            if not whole:
                tokens = speaker._tokens(TEXT, speaker.voice(None), 0.5, 0.5, (), 0)[0]
                figures = {"Tokens/s": len(tokens) / (time.perf_counter() - started)}
                continue
            speech = engine.speak(TEXT, max_tokens=count, seed=0)
            sound = speech.stats.encoder_s + speech.stats.flow_s + speech.stats.vocoder_s
            figures = chain(time.perf_counter() - started, sound, speech.seconds)
    return figures


def chain(total: float, sound: float, seconds: float) -> Figures:
    return {"Tokens, s": total - sound, "Sound, s": sound, "Real-time factor": total / seconds}


def theirs(folder: Path, *, whole: bool) -> Figures:
    """Their loader's steps. Weights are assigned and not copied, which spares their peak memory a second copy."""
    import torch
    from chatterbox.models.s3gen import S3Gen
    from chatterbox.models.t3 import T3
    from chatterbox.models.tokenizers import EnTokenizer
    from chatterbox.tts import Conditionals
    from safetensors.torch import load_file

    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    t3, s3gen, voice = T3().eval(), S3Gen().eval() if whole else None, Conditionals.load(folder / "conds.pt")
    t3.load_state_dict(load_file(folder / "t3_cfg.safetensors"), assign=True)
    if s3gen:
        s3gen.load_state_dict(load_file(folder / "s3gen.safetensors"), assign=True)
    text = torch.tensor([[255, *EnTokenizer(str(folder / "tokenizer.json")).encode(TEXT), 0]] * 2)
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


JOBS = {"write": write} | {
    f"{side.__name__}-{'chain' if whole else 't3'}": functools.partial(side, whole=whole)
    for side in (ours, theirs)
    for whole in (False, True)
}


def measured(job: str, folder: Path) -> Figures:
    """Only the reference's side can import it, so ours loads neither torch nor the watermarker."""
    paths = [ROOT] if job.startswith("ours") else [ROOT, ROOT / "build/speech"]
    done = run("env", f"PYTHONPATH={os.pathsep.join(map(str, paths))}", sys.executable, __file__, "--job", job, folder)
    return json.loads(done.output.splitlines()[-1]) | {"Peak memory, MB": done.peak_mb}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        print(json.dumps(JOBS[arguments.job[0]](Path(arguments.job[1]))))
        return
    with tempfile.TemporaryDirectory() as name:
        os.environ["EDGE_HOME"], folder = name, Path(name)
        measured("write", folder)
        done = run(EDGE, "convert", folder, "-o", folder / "model.litertlm")
        size = (folder / "model.litertlm").stat().st_size
        run(EDGE, "speak", folder / "model.litertlm", "--text", "Hi", "--max-tokens", 2, "-o", folder / "warm.wav")
        print_machine()
        print(f"Converting took {done.seconds:.1f} s and {done.peak_mb:,.0f} MB, for a bundle of {size / 1e6:,.0f} MB")
        for job, title in {"t3": "T3 alone", "chain": "The whole chain"}.items():
            sides = {"edge-lm, int8": f"ours-{job}", "chatterbox-tts, float32": f"theirs-{job}"}
            contestants = {side: functools.partial(measured, each, folder) for side, each in sides.items()}
            print_table(title, medians(contestants, arguments.rounds))


if __name__ == "__main__":
    main()
