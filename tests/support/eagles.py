"""EAGLE heads in torch, written from the papers' arithmetic with no cache and no tree, and a tiny trained model."""

import contextlib
import json

import safetensors.torch
import torch
import transformers
from torch import nn
from torch.nn import functional

from tests.support.checkpoints import LLAMA, PROSE, byte_level_tokenizer, randomize, save_tokenizer

TAPS = "eagle_aux_hidden_state_layer_ids"
EPSILON, THETA = 1e-5, 500.0
TEXT = byte_level_tokenizer().encode(PROSE).ids


class Layer(nn.Module):
    def __init__(self, config, inputs, norms):
        super().__init__()
        width, inner, self.size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
        queries, keys = (config[f"num_{kind}_heads"] * self.size for kind in ("attention", "key_value"))
        rows, bias = {"q_proj": queries, "k_proj": keys, "v_proj": keys}, config.get("qkv_bias", False)
        self.self_attn = nn.ModuleDict({name: nn.Linear(inputs, count, bias) for name, count in rows.items()})
        self.self_attn["o_proj"] = nn.Linear(queries, width, bias=False)
        shapes = {"gate_proj": (width, inner), "up_proj": (width, inner), "down_proj": (inner, width)}
        self.mlp = nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})
        for name in (*norms, "post_attention_layernorm"):
            self.add_module(name, nn.RMSNorm(width, EPSILON))

    def forward(self, x, read):
        q, k, v = (self.self_attn[f"{name}_proj"](read).unflatten(2, (-1, self.size)).transpose(1, 2) for name in "qkv")
        mixed = functional.scaled_dot_product_attention(_turned(q), _turned(k), v, is_causal=True, enable_gqa=True)
        x = x + self.self_attn.o_proj(mixed.transpose(1, 2).flatten(2))
        normed = self.post_attention_layernorm(x)
        return x + self.mlp.down_proj(functional.silu(self.mlp.gate_proj(normed)) * self.mlp.up_proj(normed))


def _turned(heads):
    length, size = heads.shape[-2:]
    radians = torch.outer(torch.arange(length), THETA ** (-torch.arange(0, size, 2) / size))
    turned = torch.complex(*heads.chunk(2, -1)) * torch.exp(1j * radians)
    return torch.cat([turned.real, turned.imag], -1)


class Head(nn.Module):
    """EAGLE-3's if it has `taps`. Its state dict has the published names. `settings` go into its config.json."""

    def __init__(self, model, taps=None, *, own=(), drafted=None, **settings):
        super().__init__()
        target = model.config.get_text_config()
        self.config = config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_size": target.hidden_size,
            "intermediate_size": 96,
            "vocab_size": target.vocab_size,
            "num_hidden_layers": 1,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 12,
            "rms_norm_eps": EPSILON,
            "rope_theta": THETA,
            "pad_token_id": 0,
            "tie_word_embeddings": False,
            **settings,
        }
        self.taps, self.targets, width = taps, (model,), config["hidden_size"]  # in a tuple, it is no submodule
        self.token_ids = torch.arange(target.vocab_size) if drafted is None else torch.tensor(sorted(drafted))
        if "embed_tokens" in own:
            self.embed_tokens = nn.Embedding(target.vocab_size, width)
        if taps or "lm_head" in own:
            self.lm_head = nn.Linear(width, len(self.token_ids), bias=False)
        later = [Layer(config, width, ["input_layernorm"]) for _ in range(1, config["num_hidden_layers"])]
        self.layers = nn.ModuleDict({str(index): layer for index, layer in enumerate(later, 1)})
        if not taps:
            self.fc, self.layers["0"] = nn.Linear(2 * width, width, config.get("bias", True)), Layer(config, width, [])
            return
        self.fc, self.norm = nn.Linear(len(taps) * target.hidden_size, width, bias=False), nn.RMSNorm(width, EPSILON)
        self.midlayer = Layer(config, 2 * width, ["input_layernorm", "hidden_norm"])
        config["draft_vocab_size"] = len(self.token_ids)
        if drafted is not None:
            self.register_buffer("d2t", self.token_ids - torch.arange(len(drafted)))
            self.register_buffer("t2d", torch.isin(torch.arange(target.vocab_size), self.token_ids))

    def states(self, ids, **inputs):
        """What the head takes from the model, for each token."""
        with torch.no_grad():
            hidden = self.targets[0](input_ids=ids, **inputs, output_hidden_states=True).hidden_states
        return self.fc(torch.cat([hidden[tap] for tap in self.taps], -1)) if self.taps else hidden[-1]

    def forward(self, states, next_ids):
        """The states that follow, and their logits."""
        model = self.targets[0]
        table = getattr(self, "embed_tokens", model.get_input_embeddings()).weight
        if self.taps:
            halves = self.midlayer.input_layernorm(table[next_ids]), self.midlayer.hidden_norm(states)
            x = self.midlayer(states, torch.cat(halves, -1))
        else:
            x = self.fc(torch.cat([table[next_ids], states], -1))
            x = self.layers["0"](x, x)
        for layer in (layer for name, layer in self.layers.items() if name != "0"):
            x = layer(x, layer.input_layernorm(x))
        if self.taps:
            return x, self.lm_head(self.norm(x))
        return x, getattr(self, "lm_head", model.lm_head)(x) / getattr(model.config, "logits_scaling", 1)

    @torch.no_grad()
    def prompt_logits(self, ids):
        """A row for each token but the first."""
        ids = torch.tensor([ids])
        return self(self.states(ids[:, :-1]), ids[:, 1:])[1][0].numpy()

    @torch.no_grad()
    def logits_after(self, ids, path, states=None):
        """Of the token after the drafts in `path`."""
        states = self.states(torch.tensor([ids[:-1]])) if states is None else states
        for count in range(len(path) + 1):
            own, logits = self(states, torch.tensor([[*ids[1:], *path[:count]]]))
            states = torch.cat([states, own[:, -1:]], 1)
        return logits[0, -1]

    def save(self, folder, file="pytorch_model.bin", change=lambda tensors: tensors):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config))
        (torch.save if file.endswith(".bin") else safetensors.torch.save_file)(change(self.state_dict()), folder / file)
        return folder


def random_head(model, *arguments, **settings):
    head = randomize(Head(model, *arguments, **settings), seed=1)
    if not head.taps:  # no norm keeps its states, scores and logits of order 1 as they are fed back
        for parameter in head.parameters():
            parameter.data *= 0.6
    return head


@contextlib.contextmanager
def _repeatable():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            yield
    finally:
        torch.set_num_threads(threads)


def _train(module, steps, loss_of):
    """On stretches of the text, in which some tokens have been replaced."""
    optimizer, text = torch.optim.Adam(module.parameters(), 0.01), torch.tensor(TEXT)
    for _ in range(steps):
        clean = text[(torch.randint(len(text), (6, 1)) + torch.arange(24)) % len(text)]
        optimizer.zero_grad()
        loss_of(torch.where(torch.rand(clean.shape) < 0.05, clean.flip(1), clean), clean).backward()
        optimizer.step()
    return module.eval().requires_grad_(False)


def trained_model(folder):
    """It knows the text by heart."""
    with _repeatable():
        config = transformers.LlamaConfig(**LLAMA | {"num_hidden_layers": 3, "intermediate_size": 64})
        model = transformers.LlamaForCausalLM(config)
        _train(model, 60, lambda ids, clean: model(ids, labels=clean).loss)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def trained_head(model, third):
    """It learns the model's distribution, from the model's states and from its own, but not for long enough."""

    def loss_of(ids, _):
        wanted = model(ids).logits[..., head.token_ids].softmax(-1).transpose(1, 2)
        states, loss = head.states(ids), 0
        own = states
        for depth in (1, 2):
            own, logits = head(own[:, :-1], ids[:, depth:])
            loss += functional.cross_entropy(logits.transpose(1, 2), wanted[..., depth:])
            if depth == 1 and not third:
                loss += 10 * functional.smooth_l1_loss(own, states[:, 1:])
        return loss

    with _repeatable():
        head = Head(model, [0, 1, 2], drafted=set(TEXT), **{TAPS: [0, 1, 2]}) if third else Head(model)
        return _train(head, 55 if third else 20, loss_of)
