"""No more of a picture or a clip is decoded than the model will take."""

import numpy as np
import PIL.Image
import pytest

import converters
import edge
from edge.media import audio, image
from tests.support.media_files import recorded, saved
from tests.support.multimodal import OMNI, all_logprobs, ask, save_idefics3


@pytest.fixture(scope="module")
def omni(tmp_path_factory):
    path = converters.convert(OMNI, tmp_path_factory.mktemp("omni") / "b", quantize="none", context=1024)
    with edge.Engine(path, threads=1) as engine:
        yield engine


def photo(seed=0):
    coarse = PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8))
    return saved(coarse.resize((1203, 901), PIL.Image.Resampling.BICUBIC), "JPEG", quality=95)


def test_f7_a_clip_that_cannot_fit_is_refused_from_its_header(omni, monkeypatch):
    data = recorded(np.zeros(18 * 60 * 16_000, np.int16), kind="FLAC")
    monkeypatch.delattr(audio, "_decode")
    chat = omni.conversation()
    for send in (chat.send, omni.session().generate):
        with pytest.raises(edge.ContextError, match="lasts 1,080 s"):
            send([edge.Audio(data), "Who?"])
    assert chat.messages == []


def test_damage_in_a_long_clip_is_found_before_the_chat_changes(omni, monkeypatch):
    data = recorded(np.random.default_rng(0).uniform(-0.5, 0.5, 16_000), kind="FLAC")
    monkeypatch.setattr(audio, "_MOST_SAMPLES_AT_ONCE", 1000)
    clip = edge.Audio(data[: len(data) // 2])
    chat = omni.conversation()
    with pytest.raises(edge.MediaError, match="damaged or cut short"):
        chat.send([clip, "Who?"])
    assert chat.messages == []


@pytest.mark.parametrize("tiled", [False, True])
def test_a_large_picture_takes_the_same_tokens_and_gives_nearly_the_same_answer(
    omni, tmp_path, load, monkeypatch, tiled
):
    engine = load(save_idefics3(tmp_path / "source")) if tiled else omni
    whole, other = (ask(engine.conversation(), [edge.Image(photo(seed)), "What?"]) for seed in (0, 1))
    monkeypatch.setattr(image, "MOST_KEPT_PIXELS", 100_000)
    large = ask(engine.conversation(), [edge.Image(photo()), "What?"])
    assert large.prompt_ids == whole.prompt_ids
    expected = all_logprobs(whole)[0]
    assert 0 < np.std(all_logprobs(large)[0] - expected) < np.std(all_logprobs(other)[0] - expected) / 10


def test_a_chat_with_a_large_picture_is_restored_with_its_cache(omni, tmp_path, monkeypatch):
    monkeypatch.setattr(image, "MOST_KEPT_PIXELS", 100_000)
    chat = omni.conversation(cache_salt="first")
    chat.send([edge.Image(photo()), "What?"], max_tokens=2)
    chat.save(tmp_path / "a.chat")
    restored = omni.restore(tmp_path / "a.chat")
    assert restored.messages == chat.messages
    found, expected = (each.send("And?", max_tokens=4) for each in (restored, chat))
    assert (found.token_ids, found.stats.cached_tokens) == (expected.token_ids, expected.stats.cached_tokens)


def test_a_chat_that_holds_a_large_picture_as_its_pixels_goes_on(omni, tmp_path, monkeypatch):
    """So earlier releases saved every picture."""
    chat = omni.conversation()
    chat.send([edge.Image(photo()), "What?"], max_tokens=2)
    chat.save(tmp_path / "a.chat")
    monkeypatch.setattr(image, "MOST_KEPT_PIXELS", 100_000)
    restored = omni.restore(tmp_path / "a.chat")
    assert restored.messages[0]["content"][0]["image"].pixels == chat.messages[0]["content"][0]["image"].pixels
    assert restored.send("And?", max_tokens=1).prompt_ids == chat.send("And?", max_tokens=1).prompt_ids
