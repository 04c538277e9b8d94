"""Tiny Gemma 4 assistants, and what transformers drafts with them."""

import itertools
import json

import torch
import transformers
from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

from edge.executor import Executor
from edge.speculative.mtp import MtpDrafter, MtpGraph, MtpStep
from tests.support.checkpoints import assert_close, random_ids, randomize, reference

IDS = [token + 10 for token in random_ids(70)]
_DEPTH = 3  # of the drafts that are taught
SLIDING, FULL = "sliding_attention", "full_attention"
# The released E2B assistant at the size of the Gemma 4 fixture, in the spelling of its config.json.
SETTINGS = {
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": 64,
    "use_ordered_embeddings": True,
    "num_centroids": 32,
    "centroid_intermediate_top_k": 6,
    "image_token_id": 6,
}
TEXT = {
    "model_type": "gemma4_text",
    "vocab_size": 512,
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_kv_shared_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 8,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}


def save_assistant(folder, text=(), train=None, **changes):
    """`train` gets the model before it is saved."""
    settings = SETTINGS | changes | {"text_config": TEXT | dict(text)}
    config = transformers.Gemma4AssistantConfig(**json.loads(json.dumps(settings)))
    model, generator = randomize(transformers.Gemma4AssistantForCausalLM(config)), torch.Generator().manual_seed(1)
    for layer in model.model.layers:
        layer.layer_scalar.uniform_(0.6, 1.2, generator=generator)
        layer.self_attn.q_norm.weight.data *= layer.self_attn.head_dim**-0.5  # which keeps the scores of order 1
    if head := model.masked_embedding:
        head.token_ordering.copy_(torch.randperm(model.vocab_size, generator=generator))
    if train:
        train(model)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


@torch.no_grad()
def reference_drafts(source, assistant, ids, count):
    """The ids and the logits that the candidate generator gives, once the main model has read all but the last id."""
    main, drafter = reference(source), reference(assistant)
    drafter.generation_config.num_assistant_tokens = count
    limits = transformers.GenerationConfig(max_length=len(ids) + count + 1)
    generator = SinglePositionMultiTokenCandidateGenerator(drafter, main.get_input_embeddings(), limits)
    outputs = main(torch.tensor([ids[:-1]]), **generator.model_kwargs_overrides)
    found, logits = generator.get_candidates(torch.tensor([ids]), {}, outputs, False, 0)
    return found[0, len(ids) :].tolist(), logits[0].numpy()


@torch.no_grad()
def _lesson(source, reply, media):
    """For each token of the reply that has enough after it: what an assistant is given, and the tokens to come."""
    main, ids = reference(source), torch.tensor(reply.prompt_ids + reply.token_ids)
    outputs = main(ids[None], **media, output_hidden_states=True, return_shared_kv_states=True)
    lasts = torch.arange(len(reply.prompt_ids) - 1, len(ids) - _DEPTH - 1)
    back = lasts[:, None] - torch.arange(len(ids))
    seen = {FULL: back >= 0, SLIDING: (back >= 0) & (back <= TEXT["sliding_window"])}
    following = ids[lasts[:, None] + 1 + torch.arange(_DEPTH + 1)]
    return lasts + 1, outputs.hidden_states[-1][0, lasts], following, seen, outputs.shared_kv_states


def learning(source, replies):
    """Gives a `train` that teaches these replies by heart. Each comes with the tensors of its prompt's pictures."""
    positions, states, following, seen, caches = zip(*(_lesson(source, *pair) for pair in replies), strict=True)
    tokens, kinds = torch.cat(following), (SLIDING, FULL)
    embeddings = reference(source).get_input_embeddings()(tokens).detach()
    context = {
        "attention_mask": {kind: torch.block_diag(*(masks[kind] for masks in seen))[None, None] for kind in kinds},
        "position_ids": torch.cat(positions)[None],
        "shared_kv_states": {
            kind: tuple(torch.cat([cache[kind][side] for cache in caches], 2) for side in (0, 1)) for kind in kinds
        },
    }

    def train(model):
        head, loss_of = model.masked_embedding, torch.nn.functional.cross_entropy
        clusters = head.token_ordering.argsort() // head.vocab_size_per_centroid
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(25):
            hidden, loss = torch.cat(states), 0
            for step in range(_DEPTH):
                given = model.pre_projection(torch.cat([embeddings[:, step], hidden], -1))
                x = model.model(inputs_embeds=given[None], use_cache=False, **context).last_hidden_state[0]
                wanted, hidden = tokens[:, step + 1], model.post_projection(x)
                loss += loss_of(model.lm_head(x), wanted) + loss_of(head.centroids(x), clusters[wanted])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return train


def assert_drafts_as_transformers(engine, source, assistant, monkeypatch):
    """Four drafts in a row: before the window of 8 is full, at its edge, and after the cache has grown."""
    found, run = [], MtpStep.run

    def recorded(*arguments):
        logits, hidden = run(*arguments)
        found.append(logits.copy())
        return logits, hidden

    executor = Executor(engine._model.decoder)
    drafter = MtpDrafter(MtpGraph(executor.decoder))
    monkeypatch.setattr(MtpStep, "run", recorded)
    for length in (2, 10, 11, len(IDS)):
        ids = IDS[:length]
        executor.prefill(ids[len(executor.tokens) : -2])
        executor.decode(ids[-2])
        *_, [guess] = itertools.islice(drafter.guesses(executor, ids, None), 4)
        tokens, logits = reference_drafts(source, assistant, ids, 4)
        assert list(guess.path) == tokens
        assert_close(found[-4:], logits)
