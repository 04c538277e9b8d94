"""A whole Chatterbox with random weights, in the makers' classes and under the released names."""

import string

import safetensors.torch
import tokenizers
import torch
from chatterbox.models.t3 import T3
from chatterbox.models.t3.llama_configs import LLAMA_CONFIGS
from chatterbox.models.t3.modules.cond_enc import T3Cond
from chatterbox.models.t3.modules.perceiver import Perceiver
from chatterbox.models.t3.modules.t3_config import T3Config
from chatterbox.tts import Conditionals

from tests.speech import reference

START, STOP = 6561, 6562
_WIDTH = 128


def t3(*, full=False):
    """Unless `full`, it is narrow and shallow. Its head is scaled so that tokens for sound are the likely ones."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        settings = T3Config.english_only()
        if not full:
            sizes = {"hidden_size": _WIDTH, "intermediate_size": 256, "num_hidden_layers": 2, "initializer_range": 0.1}
            heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 2)
            LLAMA_CONFIGS["tiny"], settings.llama_config_name = LLAMA_CONFIGS["Llama_520M"] | sizes | heads, "tiny"
        model = T3(settings).float()
        if not full:
            model.cond_enc.perceiver = Perceiver(pre_attention_query_size=_WIDTH, embedding_dim=_WIDTH)
        for name, values in model.named_parameters():
            if "norm" in name:
                values += 0.2 * torch.randn_like(values)
            elif "pos_emb" in name:
                values.normal_(std=0.5)
        model.speech_head.weight[:START] *= 4
    return model.eval().requires_grad_(False)


def voice(seed, tokens=20, flow_tokens=6):
    random = torch.Generator().manual_seed(seed)
    own = T3Cond(
        speaker_emb=torch.randn(1, 256, generator=random),
        cond_prompt_speech_tokens=torch.randint(START, (1, tokens), generator=random),
        emotion_adv=0.5 * torch.ones(1, 1, 1),
    )
    return Conditionals(own, reference.flow_conditioning(seed, flow_tokens))


def tokenizer():
    """In the released one's manner: characters and a few merges, with its control tokens at their ids."""
    merges = [("t", "h"), ("i", "n"), ("th", "e"), ("a", "n"), ("e", "r"), ("o", "u")]
    pieces = ["[STOP]", "[UNK]", "[SPACE]", *string.ascii_letters, *string.digits, *string.punctuation]
    pieces += ["".join(pair) for pair in merges]
    pieces += [*(f"<unused{index}>" for index in range(len(pieces), 255)), "[START]"]
    made = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, unk_token="[UNK]")
    )
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.add_special_tokens(["[STOP]", "[UNK]", "[SPACE]", "[START]"])
    return made


def save(folder, tokens_model, sound_model, conditionals):
    safetensors.torch.save_file(tokens_model.state_dict(), folder / "t3_cfg.safetensors")
    tokenizer().save(str(folder / "tokenizer.json"))
    conditionals.save(folder / "conds.pt")
    return reference.save_s3gen(sound_model, folder)
