"""Whisper: an encoder over 30 seconds of sound, and a decoder that attends to it."""

from converters import specs
from converters.families.module import Module
from converters.sources.checkpoint import Checkpoint
from converters.sources.config import Config
from edge.bundle import media
from edge.errors import CheckpointError

_EPSILON = 1e-5


def read(checkpoint: Checkpoint) -> specs.Model:
    config = checkpoint.config
    model = Module(checkpoint, "model")
    config.expect(is_encoder_decoder=True)
    config.ignore("forced_decoder_ids", "init_std", "median_filter_width", "num_hidden_layers", "scale_embedding")
    config.ignore("apply_spec_augment", "use_weighted_layer_sum")
    config.ignore(*(f"mask_{axis}_{key}" for axis in ("feature", "time") for key in ("length", "min_masks", "prob")))
    return specs.Model(_decoder(config, model / "decoder"), speech=_encoder(config, model / "encoder"))


def _blocks(config: Config, model: Module, side: str) -> list[specs.Block]:
    """The layers of the "encoder" or the "decoder". Only the decoder's have cross-attention."""
    width = config.size("d_model")
    intermediate_size = config.size(f"{side}_ffn_dim")
    heads = config.divisor(f"{side}_attention_heads", width)
    activation = config.choice("activation_function", specs.ACTIVATIONS, "gelu")

    def attention(layer: Module, name: str) -> tuple[specs.Norm, specs.Attention]:
        norm = (layer / f"{name}_layer_norm").layer_norm(width, _EPSILON)
        return norm, (layer / name).plain_attention(width, heads, key_bias=False)

    def block(layer: Module) -> specs.Block:
        norm = (layer / "final_layer_norm").layer_norm(width, _EPSILON)
        mlp = layer.plain_mlp(width, intermediate_size, activation)
        attention_norm, self_attention = attention(layer, "self_attn")
        cross = attention(layer, "encoder_attn") if side == "decoder" else None
        return specs.Block(attention_norm, self_attention, norm, mlp, cross=cross)

    return [block(model / "layers" / index) for index in range(config.size(f"{side}_layers"))]


def _decoder(config: Config, model: Module) -> specs.Decoder:
    width = config.size("d_model")
    context = config.size("max_target_positions", 448)
    tied = config.get("tie_word_embeddings", bool, True)
    table, head = model.tables(config.size("vocab_size"), width, tied, head="proj_out")
    return specs.Decoder(
        embedding=specs.Embedding(table),
        positions=(model / "embed_positions").weight(context, width),
        blocks=_blocks(config, model, "decoder"),
        norm=(model / "layer_norm").layer_norm(width, _EPSILON),
        head=head,
        trained_context=context,
    )


def _encoder(config: Config, model: Module) -> specs.SpeechEncoder:
    width = config.size("d_model")
    bins = config.size("num_mel_bins", 80)
    rows = config.size("max_source_positions", 1500)

    def convolution(layer: Module, inputs: int, stride: int) -> specs.Convolution:
        kernel = layer.weight(width, inputs, 3).transposed(0, 2, 1).reshaped(width, 3, 1, inputs)
        return specs.Convolution(kernel, layer.weight(width, name="bias"), (stride, 1), padding=(1, 0))

    return specs.SpeechEncoder(
        settings=_transcription(model.checkpoint, bins),
        frames=2 * rows,
        stem=[convolution(model / "conv1", bins, 1), convolution(model / "conv2", width, 2)],
        positions=(model / "embed_positions").weight(rows, width),
        blocks=_blocks(config, model, "encoder"),
        norm=(model / "layer_norm").layer_norm(width, _EPSILON),
    )


def _transcription(checkpoint: Checkpoint, bins: int) -> media.Transcription:
    """The spectrogram's settings, and the control tokens that generation_config.json names."""
    extractor = checkpoint.processor("feature_extractor")
    extractor.expect(feature_size=bins, dither=0)
    frame = extractor.size("n_fft", 400)
    hop = extractor.size("hop_length", 160)
    generation = Config(checkpoint.json("generation_config.json"), f"{checkpoint.name}/generation_config.json")
    if "no_timestamps_token_id" not in generation:
        advice = "copy generation_config.json from the OpenAI model that this one was tuned from"
        raise CheckpointError(f"{checkpoint.name} does not name Whisper's control tokens: {advice}")
    vocabulary = checkpoint.config.size("vocab_size")

    def token(key: str, value: object, followers: int = 0) -> int:
        """Check that `value` is a token id, with at least `followers` more ids after it."""
        if type(value) is not int or not 0 <= value < vocabulary - followers:
            raise generation.refuse(key, f"{value!r} is not an id that the model can have there")
        return value

    def table(key: str) -> dict[str, int]:
        """The ids of the languages or of the tasks. A model that knows only English has neither."""
        if "lang_to_id" not in generation and not generation.get("is_multilingual", bool, False):
            return {}
        return {name.strip("<|>"): token(key, value) for name, value in generation.get(key, dict).items()}

    def tokens(key: str) -> list[int]:
        return [token(key, value) for value in generation.get(key, list, [])]

    start = token("decoder_start_token_id", generation.get("decoder_start_token_id", int))
    saved_ends = checkpoint.json("generation_config.json").get("eos_token_id")
    if saved_ends and isinstance(saved_ends, list):
        ends = tokens("eos_token_id")
    else:
        ends = [token("eos_token_id", generation.get("eos_token_id", int))]
    # The main one is <|endoftext|>, which lies just before the start token and parts text from control tokens.
    end = min(ends, key=lambda each: abs(start - 1 - each))
    return media.Transcription(
        mel=media.Mel("whisper", extractor.size("sampling_rate", 16_000), frame, hop, frame, bins),
        start=start,
        end=end,
        languages=table("lang_to_id"),
        tasks=table("task_to_id"),
        no_timestamps=token("no_timestamps_token_id", generation.get("no_timestamps_token_id", int), followers=1),
        latest_first_timestamp=generation.get("max_initial_timestamp_index", int, vocabulary),
        suppressed=tokens("suppress_tokens"),
        suppressed_first=tokens("begin_suppress_tokens"),
        other_ends=[each for each in ends if each != end],
    )
