"""Gemma 3n's spectrogram and streaming audio encoders, with tiny graphs in the place of the fixture's encoder."""

import io

import litert_lm
import numpy as np
import pytest
import sentencepiece
import soundfile

import edge
from converters.graph import DType, Signature, TfliteModel, constant, ops, placeholder
from edge.bundle import names
from edge.bundle.container import Bundle, Kind, Part, write_bundle
from edge.executor.encoders import Tower
from edge.executor.step import TokenInputs
from tests.support.checkpoints import PROSE
from tests.support.foreign import fixture, repacked, words
from tests.support.litert_lm import bare_engine, chat_in_litert_lm
from tests.support.multimodal import RATE, clip, waveform

WIDTH, INNER = 64, 24  # of the decoder's rows, and of those that an adapter takes
ROWS, STRIDE = 4, 16  # what a window gives, and the frames that it moves on by


def projected(x, width):
    weight = np.random.default_rng(width).normal(0, 3 / np.sqrt(x.shape[-1]), (width, x.shape[-1]))
    return ops.fully_connected(x, constant(weight))


def as_column(mask):
    return ops.reshape(ops.cast(mask, DType.FLOAT32), [1, -1, 1])


def rows_of(frames, width):
    return projected(ops.reshape(ops.narrow(frames, 1, frames.shape[1] - STRIDE, STRIDE), [1, ROWS, -1]), width)


def row_mask(column, frame):
    """A row is real if that one of its frames is."""
    groups = ops.reshape(ops.narrow(column, 1, 0, STRIDE), [1, ROWS, -1])
    return ops.greater(ops.reshape(ops.narrow(groups, 2, frame, 1), [1, ROWS]), 0.5)


def static(bins=128, mask="mask"):
    """It drops a row that is not full, which no ratio of lengths foretells. The sine shows small errors."""
    inputs = {"src_inputs": placeholder([1, STRIDE, bins]), "mask": placeholder([1, STRIDE], DType.BOOL)}
    rows = ops.sin(ops.mul(rows_of(inputs["src_inputs"], INNER), 30))
    outputs = {"features": rows, mask: row_mask(as_column(inputs["mask"]), 3)}
    return Signature("encode", inputs, outputs), adapter(masked=True)


def streaming(*, adapted=True, marked=True, overlap=3, dtype=DType.FLOAT32):
    """Each state changes the rows. Without an adapter, LiteRT-LM takes `feature_state_0` for no overlap."""
    width, length = INNER if adapted else WIDTH, STRIDE + overlap * adapted
    inputs = {
        "audio" if not adapted else "segment_values": placeholder([1, length, 128], dtype),
        "segment_mask": placeholder([1, length], DType.BOOL),
        "prev_mask": placeholder([1, ROWS], DType.BOOL),
        "context": placeholder([1, ROWS, width]),
        "feature_state_0": placeholder([1, overlap, 1]),
        "unused_bias": placeholder([1, 1, width]),
    }
    values, mask, previous, context, tail, bias = inputs.values()
    frames = ops.mul(ops.cast(values, DType.FLOAT32), ops.add(as_column(mask), 0.5))
    rows = ops.add(rows_of(frames, width), ops.mul(context, ops.sub(as_column(previous), 0.3)))
    rows = ops.add(ops.add(rows, ops.mul(bias, 50)), ops.mul(projected(ops.reshape(tail, [1, 1, -1]), width), 2))
    rows = ops.add(rows, ops.mul(projected(as_column(previous), width), 2))
    outputs = {
        "context": rows,
        "feature_state_0": ops.narrow(ops.narrow(frames, 1, 0, overlap), 2, 0, 1),
        "features": ops.cast(ops.mul(rows, 0.5), dtype),
        "prev_mask": ops.greater(ops.reshape(ops.narrow(rows, 2, 0, 1), [1, ROWS]), 0),
    }
    if marked:
        outputs["mask"] = row_mask(as_column(mask), 3)
    return Signature("encode", inputs, outputs), adapter(masked=marked) if adapted else None


def stateless(bins):
    samples = placeholder([1, STRIDE, bins])
    return Signature("encode", {"audio": samples}, {"features": ops.mul(rows_of(samples, WIDTH), 5)}), None


def adapter(masked):
    inputs = {"features": placeholder([1, ROWS, INNER])}
    rows = projected(inputs["features"], WIDTH)
    if masked:
        inputs["mask"] = placeholder([1, ROWS], DType.BOOL)
        rows = ops.mul(rows, as_column(inputs["mask"]))
    return Signature("adapt", inputs, {"rows": rows})


def spelling(llm, placeholder):
    llm.jinja_prompt_template = llm.jinja_prompt_template.replace("<|audio|>", placeholder)


def as_gemma3n(llm):
    spelling(llm, "<audio_soft_token>")
    llm.llm_model_type.gemma3n.start_of_audio_token.token_str = "<|audio>"


def as_gemma3(llm):
    spelling(llm, "<start_of_audio>")
    llm.llm_model_type.gemma3.SetInParent()


def as_generic(bins):
    def describe(llm):
        model = llm.llm_model_type.generic_model
        model.audio_enabled = model.audio_normalize_mel = True
        model.delimiter_regex, model.audio_token_regex = r"(<\|audio\|>)", r"<\|audio\|>"
        model.audio_num_mel_bins = bins

    return describe


def as_generic_with_samples(llm):
    as_generic(128)(llm)
    model = llm.llm_model_type.generic_model
    model.skip_mel_spectrogram_extraction = model.audio_semicausal_padding = True
    model.audio_frame_length = model.audio_hop_length = 640


def as_gemma4(llm):
    """LiteRT-LM gives the end of a clip the per-layer row of token 0, and transformers that of the end's own token."""
    llm.llm_model_type.gemma4.end_of_audio_token.token_str = "<pad>"


def as_gemma4_with_samples(llm):
    as_gemma4(llm)
    llm.llm_model_type.gemma4.skip_mel_spectrogram_extraction = True


def bundled(folder, graphs, describe=as_gemma3n, **changes):
    source = Bundle(repacked(fixture("gemma4-omni"), folder / "described.litertlm", llm=describe, **changes))
    new = dict(zip((names.AUDIO_ENCODER, names.AUDIO_ADAPTER), graphs, strict=True))
    parts = [Part(old.kind, bytes(source.view(old)), old.items) for old in source.sections if old.name not in new]
    parts += [
        Part(Kind.GRAPH, TfliteModel([graph]).write, {"model_type": name}) for name, graph in new.items() if graph
    ]
    write_bundle(folder / "b.litertlm", parts)
    return folder / "b.litertlm"


def recorded(folder, frames, seed=0):
    """A clip of so many of Gemma 3n's frames."""
    path = folder / f"{frames}-{seed}.wav"
    soundfile.write(path, waveform(400 + int(160 * frames), seed), RATE)
    return path


def assert_answers_as_litert_lm(path, content):
    with edge.Engine(path, threads=1, max_tokens=16) as engine:
        reply = engine.conversation().send([part if isinstance(part, str) else edge.Audio(part) for part in content])
    assert len(words(reply.text)) > 5
    assert words(reply.text) == words(*chat_in_litert_lm(path, [content], max_tokens=16))


@pytest.mark.parametrize(
    ("describe", "bins"),
    [(as_gemma3n, 128), (as_gemma3, 128), (as_generic(128), 128), (as_generic(40), 40)],
    ids=["gemma3n", "gemma3", "generic", "fewer bins"],
)
def test_a_normalised_spectrogram_gives_the_reply_of_litert_lm(tmp_path, describe, bins):
    assert_answers_as_litert_lm(bundled(tmp_path, static(bins), describe), ["Hear", recorded(tmp_path, 70), "town"])


@pytest.mark.parametrize("typed", [True, False], ids=["gemma3n", "no model type"])
def test_a_clip_needs_no_jinja_and_no_soft_token_in_the_vocabulary(tmp_path, typed):
    model, prose = io.BytesIO(), PROSE.split()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(prose), *(a + b for a in prose for b in prose)]),
        model_writer=model,
        model_type="bpe",
        vocab_size=512,
        byte_fallback=True,
        # LiteRT-LM knows Gemma by the id 105.
        user_defined_symbols=[*(f"<{n}>" for n in range(102)), "<start_of_turn>", "<end_of_turn>", "<start_of_audio>"],
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        minloglevel=2,
    )

    def describe(llm):
        for field in ("jinja_prompt_template", "stop_tokens", "pad_token", "llm_model_type"):
            llm.ClearField(field)
        llm.start_token.token_str = "<s>"
        llm.stop_tokens.add(token_str="<end_of_turn>")
        for role in ("user", "model"):
            affixes = getattr(llm.prompt_templates, role)
            affixes.prefix, affixes.suffix = f"<start_of_turn>{role}\n", "<end_of_turn>\n"
        if typed:
            llm.llm_model_type.gemma3n.SetInParent()
        else:  # only an id of 256,000 would make it Gemma 3n there, and its template for Gemma 3 leaves clips out
            llm.jinja_prompt_template = (
                "{% for m in messages %}<start_of_turn>user\n{% for p in m.content %}"
                "{{ p.text if p.type == 'text' else '<audio_soft_token>' }}{% endfor %}<end_of_turn>\n{% endfor %}"
                "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
            )

    tokenizer = Part(Kind.SENTENCEPIECE, model.getvalue())
    path = bundled(tmp_path, static(), describe, without=[Kind.TOKENIZER], extra=[tokenizer])
    assert_answers_as_litert_lm(path, ["Hear", recorded(tmp_path, 70), "town"])


def test_a_static_encoder_may_call_its_mask_mask_out(tmp_path):
    assert_answers_as_litert_lm(bundled(tmp_path, static(mask="mask_out")), [recorded(tmp_path, 70), "town"])


@pytest.mark.parametrize(
    "options",
    [{}, {"overlap": 5}, {"adapted": False}, {"adapted": False, "marked": False}, {"dtype": DType.FLOAT16}],
    ids=["adapter", "wider overlap", "no adapter", "no adapter or mask", "float16"],
)
def test_a_streaming_encoder_gives_the_reply_of_litert_lm(tmp_path, options):
    assert_answers_as_litert_lm(bundled(tmp_path, streaming(**options)), [recorded(tmp_path, 74), "town"])


@pytest.mark.parametrize("frames", [3, 4, 19, 20, 51, 52])
def test_a_clip_may_end_anywhere_in_a_window_or_its_overlap(tmp_path, frames):
    assert_answers_as_litert_lm(bundled(tmp_path, streaming()), [recorded(tmp_path, frames), "town"])


def test_a_clip_shorter_than_a_frame_is_padded_to_one(tmp_path):
    assert_answers_as_litert_lm(bundled(tmp_path, stateless(128)), [recorded(tmp_path, -1), "town"])


def test_gemma_4_may_stream(tmp_path):
    assert_answers_as_litert_lm(bundled(tmp_path, streaming(), as_gemma4), [recorded(tmp_path, 72), "town"])


@pytest.mark.parametrize("describe", [as_gemma4_with_samples, as_generic_with_samples])
def test_plain_samples_may_follow_a_hop_of_silence(tmp_path, describe):
    path = bundled(tmp_path, stateless(640), describe)
    assert_answers_as_litert_lm(path, [recorded(tmp_path, 150), "town"])


def test_each_clip_starts_from_a_fresh_state(tmp_path):
    path, (first, second) = bundled(tmp_path, streaming()), (clip(seed=seed) for seed in (0, 1))
    with edge.Engine(path, threads=1) as used, edge.Engine(path, threads=1) as fresh:
        other = used.session().logits([first, "town"])
        ours, expected = (engine.session().logits([second, "town"]) for engine in (used, fresh))
    np.testing.assert_array_equal(ours, expected)
    assert not np.allclose(ours, other)


def test_a_second_turn_differs_from_litert_lm_in_three_known_ways(tmp_path, monkeypatch):
    """It keeps the encoder's state, feeds zeros for a reply's last token, and leaves a turn that was cut short open."""
    path, clips = bundled(tmp_path, streaming()), [recorded(tmp_path, 74), recorded(tmp_path, 60, seed=1)]
    with (
        bare_engine(path, audio_backend=litert_lm.Backend.CPU()) as bare,
        bare.create_conversation(max_output_tokens=12) as chat,
    ):
        files = [litert_lm.Content.AudioFile(str(file)) for file in clips]
        messages = map(litert_lm.Contents.of, files, ["town", "And?"])
        theirs = [str(chat.send_message(message)) for message in messages]
    state, run = {}, Tower.run

    def carrying(tower, signature, inputs, rows):
        features, found = run(tower, signature, inputs | state, rows)
        state.update({name: found[name] for name in inputs.keys() & found.keys()})
        return features, found

    monkeypatch.setattr(Tower, "run", carrying)
    with edge.Engine(path, threads=1, max_tokens=12, prefix_cache_mb=0, speculate="off") as engine:
        chat, session = engine.conversation(), engine.session()
        first, second = chat.send([edge.Audio(clips[0]), "town"]), chat.send([edge.Audio(clips[1]), "And?"])
        tokens, start = chat._core.executor.tokens[: len(second.prompt_ids)], len(first.prompt_ids)
        session._tokens = tokens[:start]
        session.prefill(first.token_ids[:-1])
        with monkeypatch.context() as patch:
            patch.setattr(TokenInputs, "fill", lambda sources, _: [array.fill(0) for array in sources.arrays.values()])
            session.prefill(first.token_ids[-1:])
        session._tokens += tokens[tokens.index(*engine.tokenize("<|turn>"), start) :]
        imitation = session.generate()
    assert [words(first.text), words(imitation.text)] == list(map(words, theirs))
    assert words(second.text) != words(theirs[1])


def test_a_clip_whose_rows_are_counted_by_the_encoder_is_encoded_once(tmp_path, monkeypatch):
    calls, run = [], Tower.run
    monkeypatch.setattr(Tower, "run", lambda *arguments: calls.append(1) or run(*arguments))
    with edge.Engine(bundled(tmp_path, streaming()), threads=1, max_tokens=2) as engine:
        chat = engine.conversation()
        chat.send([edge.Audio(recorded(tmp_path, 51)), "town"])
        chat.send("And?")
    assert len(calls) == 3


def misnamed():
    encoder, _ = stateless(128)
    return Signature("encode", {"sound": encoder.inputs["audio"]}, encoder.outputs), None


def all_overlap():
    encoder, rest = static()
    more = {name: placeholder([STRIDE]) for name in ("prev_mask", "feature_state_0")}
    return Signature("encode", encoder.inputs | more, encoder.outputs), rest


@pytest.mark.parametrize(
    ("graphs", "describe", "cause"),
    [
        (misnamed, as_gemma3n, "no input for frames"),
        (all_overlap, as_gemma3n, "16 frames at a time, of which 16 overlap"),
        (lambda: static(80), as_gemma3n, r"takes src_inputs as float32\[1, 16, 80\]"),
        (lambda: static(160), as_generic(160), "does not know how this bundle prepares audio"),
    ],
)
def test_an_encoder_that_cannot_be_fed_is_refused_and_text_still_runs(tmp_path, graphs, describe, cause):
    with edge.Engine(bundled(tmp_path, graphs(), describe), threads=1, max_tokens=2) as engine:
        chat = engine.conversation()
        with pytest.raises(edge.EdgeError, match=cause):
            chat.send([clip(), "town"])
        assert len(chat.send("town").token_ids) == 2
