"""Tiny checkpoints with random weights, made and read back by transformers."""

import functools
import json

import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

PROSE = (
    "The ferry leaves the island at seven, and Alice counts the boats in the harbour. Who is there?\n"
    "A user asks, an assistant answers, and the system keeps the time: one, two, three. Alice! Is it raining?\n"
)
SPECIAL = ["<pad>", "<eos>", "<bos>", "<|turn|>", "<|end|>", "<image>"]
PAD, EOS, BOS, TURN, END, IMAGE = range(len(SPECIAL))
TEMPLATE = (
    "{% for message in messages %}{{ '<|turn|>' + message['role'] + '\\n' + message['content'] + '<|end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|turn|>assistant\\n' }}{% endif %}"
)
LLAMA = {
    "vocab_size": 448,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": END,
}


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=440, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([*(f" {word}" for word in PROSE.split()), *["?\n"] * 9], trainer)
    tokenizer.add_tokens(["<think>", "née"])
    return tokenizer


def byte_fallback_tokenizer():
    """In the manner of Llama 2: a space mark before the first word, and bytes for what the vocabulary lacks."""
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("e", "r"), ("▁", "u")]
    vocabulary = {piece: index for index, piece in enumerate(pieces + ["".join(pair) for pair in merges])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def needs_transformers(version, reason):
    """Python 3.10 gets none after 5.20."""
    if Version(transformers.__version__) < Version(version):
        pytest.skip(f"transformers before {version} {reason}")


def save_tokenizer(folder, tokenizer=None, template=TEMPLATE, adds_start=False):
    tokenizer = tokenizer or byte_level_tokenizer()
    if adds_start:
        tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    wrapper = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<bos>", eos_token="<|end|>", chat_template=template
    )
    wrapper.save_pretrained(folder)


def randomize(model, seed=0):
    """Weights large enough that every part of the model, attention included, shows in the logits."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(noise * 1.5 * parameter[0].numel() ** -0.5)
            else:
                parameter.copy_(noise * 0.2 + (0 if name.endswith("bias") else 1))
    return model


def randomize_decoder(model):
    """Also for norms that are stored as their difference from 1, and for a tied head that would only echo."""
    decoder = randomize(model).get_decoder()
    last_norm = decoder.norm if hasattr(decoder, "norm") else decoder.embedding_norm
    last_norm.weight.data[::2] *= -1
    for module in model.modules():
        if type(module).__name__ in ("Gemma3RMSNorm", "Qwen3_5RMSNorm"):
            module.weight.data -= 1
        if hasattr(module, "A_log"):  # as after training, some heads forget at once and others hardly at all
            module.A_log.data = torch.linspace(-7, 2, len(module.A_log))
    return model


def save_llama(folder, *, seed=0, dtype=torch.float32, shard="1GB", text=None, **settings):
    model = randomize(transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA | settings)), seed)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    save_tokenizer(folder, **text or {})
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@functools.cache
def reference(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()


def reference_logits(source, ids):
    with torch.no_grad():
        return reference(source)(torch.tensor([ids])).logits[0].numpy()


def reference_greedy(source, ids, count, **options):
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": [], "pad_token_id": 0}
    return reference(source).generate(torch.tensor([ids]), **settings | options)[0, len(ids) :].tolist()


def reference_prompt(source, messages):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(len(SPECIAL), 280, count).tolist()


def assert_close(actual, expected):
    """The one tolerance for float graphs. Logits here are of order 1, and float32 rounding leaves about 1e-5."""
    np.testing.assert_allclose(actual, expected, atol=3e-4, rtol=0)


def distance(a, b):
    """The root mean square of the difference. A tiny model's logits have one of about 1.5."""
    return float(np.sqrt(np.mean(np.square(a - b))))


def mean_kl(expected, actual):
    p, q = (torch.log_softmax(torch.tensor(logits, dtype=torch.float64), -1) for logits in (expected, actual))
    return float((p.exp() * (p - q)).sum(-1).mean())
