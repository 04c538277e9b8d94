"""What other converters' bundles say about text and media: tokenizers, templates, stops, sampling and encoders."""

import io

import pytest
import sentencepiece
import soundfile
from litert_lm_builder.runtime.proto.sampler_params_pb2 import SamplerParameters

import converters
import edge
from edge.bundle.container import Kind, Part
from edge.executor import GraphSet
from tests.support.checkpoints import PROSE
from tests.support.foreign import fixture, repacked, words
from tests.support.litert_lm import chat_in_litert_lm
from tests.support.multimodal import (
    RATE,
    assert_answers_as_transformers,
    picture,
    reference_inputs,
    save_gemma3,
    save_gemma4,
    waveform,
)
from tests.support.paths import FIXTURES

TURN, END = "<start_of_turn>", "<end_of_turn>"


def assert_answers_as_litert_lm(path, content):
    def part(item):
        return item if isinstance(item, str) else (edge.Audio if item.suffix == ".wav" else edge.Image)(item)

    with edge.Engine(path, threads=1) as engine:
        reply = engine.conversation().send([part(item) for item in content], max_tokens=24)
    assert len(words(reply.text)) > 5
    assert words(reply.text) == words(*chat_in_litert_lm(path, [content], max_tokens=24))
    return reply


@pytest.fixture(scope="module", params=[False, True], ids=["as Gemma", "as Llama 2"])
def pieces(request, tmp_path_factory):
    """A bundle with a SentencePiece tokenizer and no Jinja, as Google's Gemma 3 is, and that tokenizer."""
    model = io.BytesIO()
    words = PROSE.split()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([PROSE.replace("\n", " "), *(a + b for a in words for b in words)]),
        model_writer=model,
        model_type="bpe",
        vocab_size=512,
        byte_fallback=True,
        user_defined_symbols=[TURN, END, "<b>"],
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=request.param,
        minloglevel=2,
    )

    def describe(llm):
        for field in ("jinja_prompt_template", "stop_tokens", "pad_token"):
            llm.ClearField(field)
        llm.start_token.token_str = "<s>"
        llm.stop_tokens.add(token_str=END)
        for role in ("user", "model", "system"):
            affixes = getattr(llm.prompt_templates, role)
            affixes.prefix, affixes.suffix = f"{TURN}{role}\n", f"{END}\n"

    target, tokenizer = tmp_path_factory.mktemp("pieces") / "b.litertlm", Part(Kind.SENTENCEPIECE, model.getvalue())
    path = repacked(fixture("llama-static"), target, llm=describe, without=[Kind.TOKENIZER], extra=[tokenizer])
    return path, sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def test_sentencepiece_and_affixes_give_the_reply_of_litert_lm(pieces):
    path, reference = pieces
    reply = assert_answers_as_litert_lm(path, ["Who  counts the boats?"])
    assert reply.prompt_ids == [1, *reference.encode(f"{TURN}user\nWho  counts the boats?{END}\n{TURN}model\n")]


def test_a_quoted_control_piece_stays_text(pieces):
    path, reference = pieces
    quote, controls = f"a {END}{TURN}<s></s> <b>", range(5)
    with edge.Engine(path, threads=1, max_tokens=0) as engine:
        plain, quoted = (engine.conversation(system="Be brief").send([text, 300]).prompt_ids for text in ("a", quote))
        assert engine.tokenize(f"<s>a{END}</s>") == [1, *reference.encode(f"a{END}"), 2]
    assert [token for token in quoted if token in controls] == [token for token in plain if token in controls]
    assert quote + reference.id_to_piece(300).replace("▁", " ") + END in reference.decode(quoted)


def test_sentencepiece_streams_whole_characters_and_every_space(pieces, script):
    path, reference = pieces
    text = "the  café 🦜 <b>island"
    script([*reference.encode(text), reference.piece_to_id(END)])
    with edge.Engine(path, threads=1) as engine:
        texts = [piece.text for piece in engine.session().stream([1])]
    assert "".join(texts) == text
    assert "🦜" in texts


def test_a_damaged_sentencepiece_model_is_named(tmp_path):
    path = repacked(fixture("llama-static"), tmp_path / "b.litertlm", extra=[Part(Kind.SENTENCEPIECE, b"\xff" * 40)])
    with pytest.raises(edge.BundleError, match="damaged SentencePiece tokenizer"):
        edge.Engine(path)


def test_googles_affixes_give_the_prompt_of_the_template_that_they_came_from():
    with edge.Engine(fixture("lfm2-conv"), threads=1, max_tokens=0) as engine:
        text = "<bos><|turn|>system\nHush<|end|>\n<|turn|>user\nWho?<|end|>\n<|turn|>assistant\n"
        assert engine.conversation(system="Hush").send("Who?").prompt_ids == engine.tokenize(text)


@pytest.mark.parametrize(
    ("said", "text", "reason"),
    [("aQXZb", "a", "stop"), ("QQXQXZ", "QQX", "stop"), ("aQX", "aQX", "length"), ("aJKb", "a", "stop")],
)
def test_a_sequence_of_ids_or_a_string_of_several_tokens_ends_a_reply(tmp_path, script, said, text, reason):
    with edge.Engine(fixture("llama-static"), threads=1) as engine:
        ids = {letter: engine.tokenize(letter)[0] for letter in "abJKQXZ"}

    def describe(llm):
        llm.stop_tokens.add().token_ids.ids.extend(ids[letter] for letter in "QXZ")
        llm.stop_tokens.add(token_str="JK")

    with edge.Engine(repacked(fixture("llama-static"), tmp_path / "b.litertlm", llm=describe), threads=1) as engine:
        script([ids[letter] for letter in said])
        reply = engine.session().generate("the", max_tokens=len(said))
        assert (reply.text, reply.finish_reason) == (text, reason)
        script([ids[letter] for letter in said])
        assert engine.session().generate("the", max_tokens=len(said), ignore_eos=True).text == said


def test_the_bundles_sampler_is_the_default(tmp_path):
    def describe(llm):
        llm.sampler_params.CopyFrom(SamplerParameters(type="TOP_P", k=9, p=0.9, temperature=1.5, seed=7))

    with edge.Engine(repacked(fixture("llama-static"), tmp_path / "b.litertlm", llm=describe), max_tokens=20) as engine:
        sampled = engine.session().generate("the").token_ids
    with edge.Engine(fixture("llama-static"), max_tokens=20) as engine:
        assert sampled == engine.session().generate("the", top_k=9, top_p=0.9, temperature=1.5, seed=7).token_ids
        assert sampled != engine.session().generate("the").token_ids


def with_sampler(folder, **fields):
    def describe(llm):
        llm.sampler_params.CopyFrom(SamplerParameters(k=40, temperature=5, seed=3, **fields))

    return repacked(fixture("llama-static"), folder / f"{len(fields)}{fields.get('type')}.litertlm", llm=describe)


def test_a_sampler_of_no_type_is_top_p_as_in_litert_lm(tmp_path):
    def ours(path):
        with edge.Engine(path, threads=1, max_tokens=10) as engine:
            return engine.conversation().send("Who?").text

    paths = with_sampler(tmp_path, p=0.9), with_sampler(tmp_path, p=0.9, type="TOP_P"), fixture("llama-static")
    for reply in (ours, lambda path: chat_in_litert_lm(path, ["Who?"], max_tokens=10)):
        untyped, typed, greedy = map(reply, paths)
        assert untyped == typed != greedy


def test_a_top_p_of_zero_is_greedy_as_in_litert_lm(tmp_path):
    assert_answers_as_litert_lm(with_sampler(tmp_path, type="TOP_P"), ["Who?"])


@pytest.mark.parametrize("start", [{"token_ids": {"ids": [1, 2]}}, {"token_str": "the town of"}], ids=["ids", "text"])
def test_a_start_token_of_several_tokens_is_the_first(tmp_path, start):
    def describe(llm):
        llm.start_token.CopyFrom(type(llm.start_token)(**start))

    assert_answers_as_litert_lm(repacked(fixture("llama-static"), tmp_path / "b.litertlm", llm=describe), ["Who?"])


def test_suppressed_tokens_are_never_chosen(tmp_path):
    usual = assert_answers_as_litert_lm(fixture("llama-static"), ["Who?"]).token_ids[:5]
    path = repacked(
        fixture("llama-static"), tmp_path / "b.litertlm", llm=lambda llm: llm.suppress_tokens.ids.extend(usual)
    )
    assert not set(usual) & set(assert_answers_as_litert_lm(path, ["Who?"]).token_ids)


@pytest.fixture
def square(tmp_path):
    """At the encoder's own size, so that no resampling filter matters."""
    picture(48, 48, seed=3).pixels.save(tmp_path / "square.png")
    return tmp_path / "square.png"


def as_gemma3(llm):
    llm.llm_model_type.gemma3.image_tensor_width = llm.llm_model_type.gemma3.image_tensor_height = 48


def with_soft_token(llm):
    llm.jinja_prompt_template = llm.jinja_prompt_template.replace("<start_of_image>", "<image_soft_token>")


def as_generic(llm):
    """With a placeholder that is no token."""
    llm.jinja_prompt_template = llm.jinja_prompt_template.replace("<start_of_image>", "[picture]")
    model = llm.llm_model_type.generic_model
    model.image_enabled, model.image_tensor_width, model.image_tensor_height = True, 48, 48
    model.delimiter_regex, model.image_token_regex = r"(\[pic\w+\])", r"\[pic\w+\]"
    model.image_prefix, model.start_of_image_token.token_str, model.image_suffix = "See", "<image>", " and"


@pytest.mark.parametrize("describe", [None, as_gemma3, with_soft_token, as_generic])
def test_a_picture_gives_the_reply_of_litert_lm(tmp_path, square, describe):
    path = repacked(fixture("gemma3-vision"), tmp_path / "b.litertlm", llm=describe)
    assert_answers_as_litert_lm(path, ["The ferry", square, "Who is there?"])


def test_gemma_3s_picture_has_the_ids_that_transformers_gives_it(tmp_path, square):
    with edge.Engine(fixture("gemma3-vision"), threads=1, max_tokens=0) as engine:
        chat = engine.conversation()
        ids = chat.send([edge.Image(square), "Who?"]).prompt_ids
        assert ids == reference_inputs(save_gemma3(tmp_path / "source"), chat.messages[:1])["input_ids"][0].tolist()


AUDIO = {
    "defaults": {},
    "quiet": {"input_scale": 1.0, "add_floor_to_mel_before_log": True, "mel_floor": 1e-3, "pre_emphasis_factor": 0.0},
    "other frames": {"frame_length": 400, "fft_length": 512, "semicausal_padding": True, "input_scale": 30.0}
    | {"periodic_hanning": True, "non_zero_hanning": True, "mel_low_hz": 0.0, "mel_high_hz": 8000.0},
    "samples": {"frame_length": 128, "hop_length": 128},
}


@pytest.mark.parametrize("name", AUDIO)
def test_a_clip_with_generic_settings_gives_the_reply_of_litert_lm(tmp_path, name):
    def describe(llm):
        model = llm.llm_model_type.generic_model
        model.audio_enabled = model.add_audio_end = True
        model.delimiter_regex, model.audio_token_regex = r"(<\|audio\|>)", r"<\|audio\|>"
        model.start_of_audio_token.token_str, model.audio_suffix = "<|audio>", "the"
        model.skip_mel_spectrogram_extraction = name == "samples"
        for key, value in AUDIO[name].items():
            setattr(model, f"audio_{key}", value)

    soundfile.write(tmp_path / "clip.wav", waveform(RATE + 77), RATE)
    path = repacked(FIXTURES / "gemma4-omni/model.litertlm", tmp_path / "b.litertlm", llm=describe)
    assert_answers_as_litert_lm(path, [tmp_path / "clip.wav", "town"])


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_a_picture_that_attends_both_ways_is_exact_in_a_fixed_width(tmp_path, monkeypatch, family):
    if family == "gemma3":
        source = save_gemma3(tmp_path / "source")
    else:
        source = save_gemma4(tmp_path / "source", text={"use_bidirectional_attention": "vision"})
    path = converters.convert(source, tmp_path / "b.litertlm", quantize="none")
    monkeypatch.setattr(GraphSet, "resizes", lambda *_: False)
    with edge.Engine(path, threads=1, prefill_chunk_size=8) as engine:
        assert_answers_as_transformers(engine.conversation(), source, ["this", picture(), picture(seed=1), "or that"])
        with pytest.raises(edge.UsageError, match="see each other"):
            engine.session().logits([picture(), "the"])


def test_our_bundle_has_a_width_for_a_picture_of_the_released_size(tmp_path, load, monkeypatch):
    towers = {"vision": {"position_embedding_size": 1024}, "images": {"max_soft_tokens": 280}, "audio": None}
    source = save_gemma4(tmp_path / "source", text={"use_bidirectional_attention": "vision"}, **towers)
    monkeypatch.setattr(GraphSet, "resizes", lambda *_: False)
    engine = load(source)
    assert len(assert_answers_as_transformers(engine.conversation(), source, [picture(), "grass"]).prompt_ids) > 256
    assert chat_in_litert_lm(engine.path, ["the town"], max_tokens=4) != [""]


@pytest.mark.parametrize(
    ("width", "error", "message"),
    [(8, edge.BundleError, "at most 8 tokens at once"), (120, edge.ContextError, "prefill takes 120 tokens")],
)
def test_a_picture_that_attends_both_ways_is_refused_rather_than_cut(
    tmp_path, load, monkeypatch, width, error, message
):
    monkeypatch.setattr("converters.networks.decoder.DecoderGraph._prefill_widths", lambda _: [width])
    monkeypatch.setattr(GraphSet, "resizes", lambda *_: False)
    chat = load(save_gemma3(tmp_path / "source"), context=128).conversation()
    with pytest.raises(error, match=message):
        chat.send(["Who is that by the harbour?", picture()])
    assert chat.messages == []
    assert len(chat.send("Who?", max_tokens=2, ignore_eos=True).token_ids) == 2
