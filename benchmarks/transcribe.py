"""Time to transcribe a minute of speech with whisper-tiny, beside transformers. Run this on an idle machine.

Each side has loaded its model and transcribed a short clip before it is timed from the minute's file to its text. Both
detect the language, decode greedily with timestamps, and move through the clip a window at a time.
"""

import argparse
import difflib
import re
import time
from collections.abc import Callable
from pathlib import Path

import soundfile
from harness import EDGE, ROOT, THREADS, Figures, in_a_process, medians, print_machine, print_table, run, scratch_home

MODEL = "openai/whisper-tiny"
SHORT = ROOT / "assets/speech.flac"
LONG = ROOT / "tests/fixtures/speech/long.ogg"
SECONDS = 60

Transcribe = Callable[[Path], str]


def ours(bundle: str) -> Transcribe:
    import edge

    engine = edge.Engine(bundle, threads=THREADS)
    return lambda clip: engine.transcribe(clip).text


def reference(setting: str) -> Transcribe:
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    dtype = torch.bfloat16 if setting == "bfloat16" else torch.float32
    model = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL, dtype=dtype).eval()
    if setting == "int8":
        model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, inplace=True)
    processor = transformers.WhisperProcessor.from_pretrained(MODEL)

    @torch.inference_mode()
    def transcribe(clip: Path) -> str:
        samples, rate = soundfile.read(clip, dtype="float32")
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * rate else {}
        inputs = processor(samples, sampling_rate=rate, return_attention_mask=True, return_tensors="pt", **whole)
        ids = model.generate(**inputs.to(dtype), return_timestamps=True)
        return processor.decode(ids[0], skip_special_tokens=True)

    return transcribe


def words_right(text: str) -> int:
    """Count the words that were transcribed correctly, which shows that a side did the whole job."""
    said, heard = (re.findall(r"\w+", words.lower()) for words in (LONG.with_suffix(".txt").read_text(), text))
    return sum(block.size for block in difflib.SequenceMatcher(None, said, heard, False).get_matching_blocks())


def contestant(side: str, setting: str, clip: str) -> Figures:
    load = ours if side == "ours" else reference
    transcribe = load(setting)
    transcribe(SHORT)
    started = time.perf_counter()
    text = transcribe(Path(clip))
    return {"Time, ms": 1000 * (time.perf_counter() - started), "Words right": words_right(text)}


def measure(*arguments: object) -> Figures:
    done = in_a_process(contestant, *arguments)
    return done.result | {"Whole process, s": done.seconds, "Peak memory, MB": done.peak_mb}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with scratch_home() as folder:
        bundle = folder / "model.litertlm"
        clip = folder / "minute.wav"
        samples, rate = soundfile.read(LONG)
        soundfile.write(clip, samples[: SECONDS * rate], rate)
        run(EDGE, "convert", MODEL, "-o", bundle)
        measure("ours", bundle, clip)  # builds the weight cache
        contestants = {
            "edge-lm, int8": lambda: measure("ours", bundle, clip),
            "transformers, float32": lambda: measure("reference", "float32", clip),
            "transformers, bfloat16": lambda: measure("reference", "bfloat16", clip),
            "transformers, dynamic int8": lambda: measure("reference", "int8", clip),
        }
        results = medians(contestants, arguments.rounds)
    print_machine()
    print_table(f"whisper-tiny, {SECONDS} s of speech", results)


if __name__ == "__main__":
    main()
