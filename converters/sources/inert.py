"""Tells from its name that a setting cannot change a model's logits.

Training tools keep notes of their own in a model's config, and each release adds some. So a key is judged by what its
words say it is about. One that says nothing known might be a part of the model that edge-lm lacks.
"""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Who wrote the key, by its first word. A key that begins with an underscore is private.
_TOOLS = _words("axolotl deepspeed fsdp liger llamafactory peft swift trainer transformers trl unsloth wandb") | {""}
# What the value is, by the last word: where the model comes from, or how its numbers are stored and computed.
_KINDS = _words(
    """
    author commit description hash license name note notes path revision tags url version
    cache dtype implementation tp
    """
)
# What the setting is for, by any word: training, classifying, or choosing a kernel.
_SUBJECTS = _words(
    """
    checkpointing dropout finetuning gradient initializer layerdrop loss lr neftune packing pdrop training
    classifier id2label label2id labels
    flash xformers
    """
)
# A token's id, and a limit on how much text a tool gives the model.
_ENDINGS = ("_token_id", "_token_ids", "max_length", "max_model_len", "seq_len", "seq_length", "sequence_len")
# Settings of transformers' base classes, with which it generates, loads or returns results.
_COMMON = _words(
    """
    architectures auto_map bad_words_ids begin_suppress_tokens chunk_size_feed_forward cross_attention_hidden_size
    diversity_penalty do_sample early_stopping encoder_no_repeat_ngram_size exponential_decay_length_penalty is_decoder
    keys_to_ignore_at_inference length_penalty max_new_tokens min_length model_type no_repeat_ngram_size num_beam_groups
    num_beams num_return_sequences output_attentions output_hidden_states output_scores padding_side prefix problem_type
    remove_invalid_values repetition_penalty return_dict return_dict_in_generate suppress_tokens task_specific_params
    temperature tie_encoder_decoder tokenizer_class top_k top_p torchscript transformers.js_config typical_p
    use_bfloat16
    """
)


def is_inert(key: str, value: object) -> bool:
    """Whether a setting that nothing has read leaves the logits alone. A feature that is switched off does too."""
    if value is False or value in ("", [], {}):
        return True
    words = key.split("_")
    is_bookkeeping = words[0] in _TOOLS or words[-1] in _KINDS or not _SUBJECTS.isdisjoint(words)
    return is_bookkeeping or key.endswith(_ENDINGS) or key in _COMMON
