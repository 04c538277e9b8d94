"""Files of examples, and the loss that transformers finds on them."""

import contextlib
import json

import torch
import transformers

from edge.evaluation.task.cases import read_cases
from edge.evaluation.task.trial import Setup, Trial
from tests.support.checkpoints import reference


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **rest):
    return {"role": "assistant", "content": content, **rest}


def write_rows(path, *rows):
    """A row is an object, a list of messages, or the text of its line."""
    objects = [{"messages": row} if isinstance(row, list) else row for row in rows]
    lines = [row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in objects]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def run_trial(bundle, file, *, runtime="edge", raw=False, all_turns=False, context=None, lora=None, **options):
    """One model's result, from this process, where a test can script its replies."""
    cases = read_cases(file, all_turns=all_turns, raw=raw)
    engine_args = {"runtime": runtime, "threads": 1, "context": context}
    with contextlib.closing(Trial(Setup("tiny", bundle, engine_args, options, raw, "x" * 50, lora))) as trial:
        for case in cases:
            trial.answer(case)
        for index, case in enumerate(cases):
            trial.score(index, case)
        return trial.result()


def reference_loss(source, chats, model=None, **variables):
    """The loss of training on each chat's last message, up to and with its end token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    total = 0
    count = 0
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True, **variables)["input_ids"]
        ids = tokenizer.apply_chat_template(chat, **variables)["input_ids"]
        answer = ids[len(prompt) : ids.index(tokenizer.eos_token_id, len(prompt)) + 1]
        total += len(answer) * loss_after(model or reference(source), prompt, answer)
        count += len(answer)
    return total / count


def loss_after(model, prompt, answer, **inputs):
    labels = [-100] * len(prompt) + answer
    with torch.no_grad():
        return model(input_ids=torch.tensor([prompt + answer]), labels=torch.tensor([labels]), **inputs).loss.item()
