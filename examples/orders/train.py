"""Trains a LoRA adapter on train.jsonl, on a CPU, and saves it in the folder `adapter`."""

import json
from pathlib import Path

import peft
import torch
import transformers

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 3
LEARNING_RATE = 4e-3
MODULES = ["q_proj", "k_proj", "v_proj", "o_proj"]  # all that LiteRT-LM can adapt without a merge
IGNORED = -100  # the label of a token that adds nothing to the loss


def encode(tokenizer: transformers.PreTrainedTokenizerBase, messages: list[dict[str, str]]) -> dict[str, list[int]]:
    """The chat's tokens, of which only the answer's are learnt."""
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    chat = tokenizer.apply_chat_template(messages)["input_ids"]
    return {"input_ids": chat, "labels": [IGNORED] * len(prompt) + chat[len(prompt) :]}


def main() -> None:
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    lines = Path("train.jsonl").read_text(encoding="utf-8").splitlines()
    examples = [encode(tokenizer, json.loads(line)["messages"]) for line in lines]
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    batches = torch.utils.data.DataLoader(examples, BATCH_SIZE, collate_fn=collate)

    base = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules=MODULES))
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 2, len(batches))

    model.train()
    for step, batch in enumerate(batches, 1):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        print(f"step {step} of {len(batches)}: loss {loss.item():.3f}")
    model.save_pretrained("adapter")


if __name__ == "__main__":
    main()
