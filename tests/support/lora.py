"""Tiny PEFT adapters."""

import peft
import torch
import transformers

from tests.support.checkpoints import (
    random_ids,
)

IDS = [token + 10 for token in random_ids(40)]


def save_adapter(source, folder, kind=transformers.AutoModelForCausalLM, rows=None, saving=None, **settings):
    """Returns the adapted model, as PEFT loads it from the folder.

    The base's tables are resized to `rows`, and `saving` has options for `save_pretrained`.
    """

    def base():
        model = kind.from_pretrained(source)
        if rows:
            model.resize_token_embeddings(rows, mean_resizing=False)
        return model

    if "token_indices" in settings:
        config = peft.TrainableTokensConfig(**settings)
    else:
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings)
    model, generator = peft.get_peft_model(base(), config), torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder, **saving or {})
    return peft.PeftModel.from_pretrained(base(), folder).eval().requires_grad_(False)
