"""Time to the first token for a picture with SmolVLM, beside transformers. Run this on an idle machine.

Each side has loaded its model and answered once before it is timed from the picture's file to the first token.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from harness import EDGE, ROOT, THREADS, Figures, in_a_process, medians, print_machine, print_table, run, scratch_home

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PICTURE = ROOT / "assets/house.jpg"
QUESTION = "Describe this picture."

Answer = Callable[[Path], int]  # returns the prompt's length


def ours(bundle: str, tiled: bool) -> Answer:
    import edge

    engine = edge.Engine(bundle, threads=THREADS)

    def answer(picture: Path) -> int:
        image = edge.Image(picture, token_budget=None if tiled else 64)
        return len(engine.conversation().send([image, QUESTION], max_tokens=1).prompt_ids)

    return answer


def reference(dtype: str, tiled: bool) -> Answer:
    import PIL.Image
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype).eval()
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    size = {} if tiled else {"size": {"longest_edge": 512}}

    def answer(picture: Path) -> int:
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[PIL.Image.open(picture)], return_tensors="pt", **size)
        model.generate(**inputs, max_new_tokens=1, do_sample=False)
        return inputs["input_ids"].shape[1]

    return answer


def contestant(side: str, setting: str, tiled: bool) -> Figures:
    import PIL.Image

    load = ours if side == "ours" else reference
    answer = load(setting, tiled)
    with tempfile.TemporaryDirectory() as folder:
        other = Path(folder, "other.png")  # so that no result is cached
        PIL.Image.new("RGB", (1024, 200), "teal").save(other)
        answer(other)
    started = time.perf_counter()
    tokens = answer(PICTURE)
    return {"First token, s": time.perf_counter() - started, "Prompt tokens": tokens}


def measure(*arguments: object) -> Figures:
    done = in_a_process(contestant, *arguments)
    return done.result | {"Peak memory, MB": done.peak_mb}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print_machine()
    with scratch_home() as folder:
        bundle = folder / "model.litertlm"
        run(EDGE, "convert", MODEL, "-o", bundle)
        measure("ours", bundle, False)  # builds the weight cache
        for title, tiled in (("13 views, the default", True), ("One view", False)):
            contestants = {
                "edge-lm, int8": lambda tiled=tiled: measure("ours", bundle, tiled),
                "transformers, float32": lambda tiled=tiled: measure("reference", "float32", tiled),
                "transformers, bfloat16": lambda tiled=tiled: measure("reference", "bfloat16", tiled),
            }
            print_table(title, medians(contestants, arguments.rounds))


if __name__ == "__main__":
    main()
