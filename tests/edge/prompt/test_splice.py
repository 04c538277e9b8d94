"""Prompts that mix text, ids, pictures and clips, on any turn and in chunks of any size."""

import dataclasses
import io
import itertools

import numpy as np
import pytest
import soundfile
import torch

import converters
import edge
from converters import packing
from converters.graph import DType, TfliteModel, ops
from edge.bundle import names
from edge.executor.encoders import Tower
from tests.support.checkpoints import assert_close
from tests.support.command import edge_command, edge_json
from tests.support.multimodal import (
    OMNI,
    RATE,
    all_logprobs,
    ask,
    assert_answers_as_transformers,
    clip,
    picture,
    reference_inputs,
    reference_model,
    save_gemma3,
    save_gemma4,
    save_idefics3,
    waveform,
)

PROMPTS = {
    "no media": ["watch the children in the last carriage count the bridges"],
    "one picture": [picture(), "grass"],
    "two pictures": ["this", picture(), picture(30, 50, seed=1), "or that"],
    "a clip": [clip(RATE), "town"],
    "both": [clip(), "and", picture(), "then", clip(3000, seed=1)],
}
WIDTHS = [1, 2, 7, 8, 9, 32, 64, 500, None]  # the sliding window is 8, and a picture has up to 70 rows


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each model's checkpoint and float bundle."""
    folder = tmp_path_factory.mktemp("media")
    sources = {
        "causal": OMNI,
        "bidirectional": save_gemma4(folder / "both", text={"use_bidirectional_attention": "vision"}),
        "gemma3": save_gemma3(folder / "gemma3"),
        "tiled": save_idefics3(folder / "tiled"),
    }
    return {
        name: (source, converters.convert(source, folder / f"{name}.litertlm", quantize="none"))
        for name, source in sources.items()
    }


@pytest.fixture(scope="module")
def omni(models):
    with edge.Engine(models["causal"][1]) as engine:
        yield engine


@pytest.fixture
def encoded(monkeypatch):
    """Gets an entry for each run of an encoder."""
    real, runs = Tower.run, []
    monkeypatch.setattr(Tower, "run", lambda *arguments: runs.append(arguments[1]) or real(*arguments))
    return runs


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("model", ["causal", "bidirectional", "gemma3", "tiled"])
def test_every_chunk_size_gives_the_logits_of_transformers(models, model, width):
    source, bundle = models[model]
    with edge.Engine(bundle, threads=1, prefill_chunk_size=width) as engine:
        for content in list(PROMPTS.values())[: 3 if model in ("gemma3", "tiled") else None]:
            assert_answers_as_transformers(engine.conversation(), source, content)


@pytest.mark.parametrize("model", ["causal", "bidirectional"])
def test_a_session_gives_the_logits_inside_a_picture_and_a_clip_too(models, model):
    source, bundle = models[model]
    inputs = reference_inputs(source, [{"role": "user", "content": parts(picture(), clip())}])
    with torch.no_grad():
        expected = reference_model(source)(**inputs).logits[0].numpy()
    with edge.Engine(bundle, prefill_chunk_size=16) as engine:
        session = engine.session()
        logits = session.logits(["<|turn>user\n", picture(), clip(), "<turn|>\n<|turn>assistant\n"])
    assert session.token_ids == inputs["input_ids"][0].tolist()
    assert_close(logits, expected)


def parts(*media):
    kinds = ["image" if isinstance(medium, edge.Image) else "audio" for medium in media]
    return [{"type": kind, kind: medium} for kind, medium in zip(kinds, media, strict=True)]


@pytest.mark.parametrize("model", ["causal", "bidirectional"])
def test_media_can_come_on_any_turn(models, model):
    source, bundle = models[model]
    with edge.Engine(bundle) as engine:
        chat = engine.conversation()
        replies = [assert_answers_as_transformers(chat, source, content) for content in PROMPTS.values()]
    for earlier, reply in itertools.pairwise(replies):
        assert reply.stats.cached_tokens >= len(earlier.prompt_ids)


def test_token_ids_stand_in_a_message_as_they_are(omni):
    reply = ask(omni.conversation(), ["the", 300, 3, picture(), np.int64(301), "town"])
    start, end = (reply.prompt_ids.index(token) for token in omni.tokenize("<|image><image|>"))
    assert reply.prompt_ids[start - 2 : start] == [300, 3]
    assert reply.prompt_ids[end + 1] == 301


def test_a_message_that_quotes_a_placeholder_takes_no_slot(omni):
    quote = "<|image|> <|audio|> <|image> <image|>"
    plain, quoted = (ask(omni.conversation(), [text, picture()]).prompt_ids for text in ("a", quote))
    assert [token for token in quoted if token < 12] == [token for token in plain if token < 12]
    assert quote in omni.detokenize(quoted)


def test_a_second_question_runs_no_encoder(models, encoded):
    with edge.Engine(models["causal"][1]) as engine:
        chat = engine.conversation()
        first = ask(chat, [picture(), clip(), "grass"])
        assert len(encoded) == 2
        assert first.stats.encoder_s > 0
        assert ask(chat, "and the town").stats.cached_tokens >= len(first.prompt_ids)
        assert ask(engine.conversation(), [picture(), clip(), "grass"]).token_ids == first.token_ids
    assert len(encoded) == 2


def test_the_cache_of_rows_is_bounded(models, encoded, monkeypatch):
    monkeypatch.setattr("edge.executor.encoders._CACHE_BYTES", 40_000)  # two pictures
    with edge.Engine(models["causal"][1], prefix_cache_mb=0) as engine:
        for seed in (0, 1, 2, 2, 0):
            ask(engine.conversation(), [picture(seed=seed)])
    assert len(encoded) == 4


@pytest.mark.parametrize("model", ["causal", "bidirectional", "tiled"])
def test_a_picture_that_differs_in_one_corner_gets_its_own_answer(models, model):
    source, bundle = models[model]
    pixels = np.array(picture().pixels)
    pixels[-4:, -4:] ^= 255
    with edge.Engine(bundle) as engine:
        chat = engine.conversation()
        first = assert_answers_as_transformers(chat, source, [picture(), "grass"])
        assert_answers_as_transformers(chat, source, [edge.Image(pixels), "grass"])
        second = assert_answers_as_transformers(engine.conversation(), source, [edge.Image(pixels), "grass"])
    assert np.abs(all_logprobs(first) - all_logprobs(second)).max() > 1e-3


def test_every_form_of_a_picture_and_a_clip_gives_the_same_answer(omni, tmp_path):
    image, samples = picture().pixels, waveform(4000)
    image.save(tmp_path / "a.png")
    soundfile.write(tmp_path / "a.wav", samples, RATE, "FLOAT")
    png, wav = (tmp_path / "a.png").read_bytes(), (tmp_path / "a.wav").read_bytes()
    forms = [
        [image, edge.Audio(samples, sample_rate=RATE)],
        [edge.Image(tmp_path / "a.png"), edge.Audio(tmp_path / "a.wav")],
        [edge.Image(png), edge.Audio(io.BytesIO(wav))],
        [{"type": "image", "path": str(tmp_path / "a.png")}, {"type": "audio", "audio": wav}],
    ]
    first, *others = (all_logprobs(ask(omni.conversation(), content)) for content in forms)
    for other in others:
        np.testing.assert_array_equal(other, first)


@pytest.mark.parametrize("samples", [0, 1])
def test_a_clip_with_no_frame_takes_no_slot(omni, samples):
    reply = ask(omni.conversation(), [edge.Audio(np.zeros(samples, np.float32), sample_rate=RATE), "town"])
    assert "<|audio><audio|>town" in omni.detokenize(reply.prompt_ids)


def test_a_clip_longer_than_the_window_is_heard_to_its_end(load, encoded):
    engine, samples = load(OMNI, context=2048), waveform(65 * RATE)
    reply = ask(engine.conversation(), [edge.Audio(samples, sample_rate=RATE)], 1)
    assert reply.prompt_ids.count(*engine.tokenize("<|audio|>")) == 65 * 25
    assert len(encoded) == 3
    samples[-RATE // 4 :] = 0
    other = ask(engine.conversation(), [edge.Audio(samples, sample_rate=RATE)], 1)
    assert np.abs(all_logprobs(reply) - all_logprobs(other)).max() > 0.01


def test_a_refused_message_runs_no_encoder_and_the_chat_goes_on(models, encoded, tmp_path):
    source, bundle = models["causal"]
    (tmp_path / "cut.png").write_bytes((OMNI.parent / "image.png").read_bytes()[:200])
    with edge.Engine(bundle, context=120) as engine:
        chat = engine.conversation()
        ask(chat, "the town")
        before = chat.messages, chat.position
        with pytest.raises(edge.ContextError):
            chat.send([picture(), picture(seed=1)])
        with pytest.raises(edge.MediaError, match=r"cut\.png"):
            chat.send([picture(), {"type": "image", "path": tmp_path / "cut.png"}])
        assert (chat.messages, chat.position, encoded) == (*before, [])
        assert_answers_as_transformers(chat, source, [picture(), "grass"])


def test_a_model_without_the_encoder_says_so(engine, models):
    with pytest.raises(edge.UsageError, match="takes no pictures"):
        engine.conversation().send([picture(), "Who is there?"])
    with edge.Engine(models["tiled"][1]) as seeing, pytest.raises(edge.UsageError, match="takes no audio"):
        seeing.session().prefill([clip()])


def test_cancelling_stops_between_two_tiles(models, encoded, monkeypatch):
    source, bundle = models["tiled"]
    with edge.Engine(bundle) as engine:
        chat, real = engine.conversation(), Tower.encode
        with monkeypatch.context() as patch:
            patch.setattr(Tower, "encode", lambda *arguments: chat.cancel() or real(*arguments))
            assert chat.send([picture(), "Who is there?"]).finish_reason == "cancelled"
        assert len(encoded) == 1
        assert_answers_as_transformers(chat, source, "Is it raining?")


@pytest.fixture
def altered(load, monkeypatch):
    """Opens a bundle of the fixture in which `change` acts on what one graph gives."""
    real = packing.build

    def altered(section, change):
        def build(*arguments):
            graphs, states = real(*arguments)
            (signature,) = graphs[section].signatures
            outputs = {name: change(tensor) for name, tensor in signature.outputs.items()}
            return graphs | {section: TfliteModel([dataclasses.replace(signature, outputs=outputs)])}, states

        monkeypatch.setattr(packing, "build", build)
        return load(OMNI)

    return altered


GIVERS = [names.EMBEDDER, names.PER_LAYER_EMBEDDER, names.VISION_ADAPTER, names.AUDIO_ADAPTER, names.END_OF_AUDIO]


@pytest.mark.parametrize("section", GIVERS)
def test_float16_rows_are_converted(omni, altered, section):
    engine = altered(section, lambda rows: ops.cast(rows, DType.FLOAT16))
    rounded, exact = (all_logprobs(ask(model.conversation(), PROMPTS["both"], 1)) for model in (engine, omni))
    assert 0 < np.abs(rounded - exact).max() < 0.05


@pytest.mark.parametrize("section", GIVERS)
@pytest.mark.parametrize(
    ("change", "found"),
    [
        (lambda rows: ops.narrow(rows, len(rows.shape) - 1, 0, 5), "5]"),
        (lambda rows: ops.cast(rows, DType.INT32), "int32"),
    ],
    ids=["width", "type"],
)
def test_rows_of_a_wrong_width_or_type_are_refused(altered, section, change, found):
    with pytest.raises(edge.BundleError, match=f"gives rows of [^ ]*( \\d+)?.*{found}.*but the decoder's"):
        ask(altered(section, change).conversation(), PROMPTS["both"])


def test_the_command_puts_media_before_the_text(omni):
    image, audio = OMNI.parent / "image.png", OMNI.parent / "audio.wav"
    found = edge_json("run", omni.path, "--prompt", "grass", "--image", image, "--audio", audio, "--max-tokens", 4)
    reply = omni.conversation().send([edge.Image(image), edge.Audio(audio), "grass"], max_tokens=4)
    assert (found["prompt_ids"], found["token_ids"]) == (reply.prompt_ids, reply.token_ids)
    small = edge_json("run", omni.path, "--prompt", "a", "--image", image, "--image-tokens", 10, "--max-tokens", 1)
    assert 0 < small["prompt_ids"].count(*omni.tokenize("<|image|>")) <= 10


def test_the_command_names_a_damaged_file_in_one_line(omni, tmp_path):
    (tmp_path / "photo.jpg").write_text("not a picture")
    _, error = edge_command("run", omni.path, "--prompt", "a", "--image", tmp_path / "photo.jpg", status=2)
    assert "photo.jpg" in error
    assert error.count("\n") == 1
