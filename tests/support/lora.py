"""Tiny PEFT adapters."""

import peft
import torch
import transformers

from tests.support.checkpoints import (
    random_ids,
)

IDS = [token + 10 for token in random_ids(40)]


def save_adapter(source, folder, kind=transformers.AutoModelForCausalLM, **settings):
    """Returns the adapted model, as PEFT loads it from the folder."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings)
    model, generator = peft.get_peft_model(kind.from_pretrained(source), config), torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder)
    return peft.PeftModel.from_pretrained(kind.from_pretrained(source), folder).eval().requires_grad_(False)
