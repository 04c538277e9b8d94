"""Gemma 3n with its towers, against transformers and in LiteRT-LM. test_families.py has its text model too."""

import json
import shutil

import numpy as np
import pytest
import torch

import converters
import edge
from converters.calibration.blocks import STREAM, BlockGraph, embed_ids
from converters.families import FAMILIES
from converters.sources.checkpoint import Checkpoint
from tests.support import mobilenet
from tests.support.agreement import assert_same_chat, short_reply
from tests.support.checkpoints import assert_close, edit_json, needs_transformers, random_ids, reference
from tests.support.families import save_published
from tests.support.gemma3n import HARD_TOKENS, save_gemma3n, without_timm
from tests.support.litert_lm import in_litert_lm
from tests.support.multimodal import RATE, assert_answers_as_transformers, clip, picture, reference_model


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = save_gemma3n(tmp_path_factory.mktemp("gemma3n"))
    with without_timm():
        reference_model(folder)
    return folder


@pytest.fixture(scope="module")
def omni(source, tmp_path_factory):
    path = converters.convert(source, tmp_path_factory.mktemp("bundle") / "omni.litertlm", quantize="none")
    with edge.Engine(path) as engine:
        yield engine


def test_a_chat_with_a_picture_and_a_clip_matches_transformers(omni, source):
    chat = omni.conversation()
    for content in (["Who is", mobilenet.known_picture(), "there?"], [clip(3 * RATE), "Alice?"], "Is it raining?"):
        assert_answers_as_transformers(chat, source, content)


# transformers pads a clip to a multiple of 128 samples, and its frames take 513. The encoder is resized at 14,080.
@pytest.mark.parametrize("samples", [513, 3072, 3073, 3200, 14_080, 14_081, 30 * RATE])
def test_a_clip_of_any_length_is_padded_as_in_transformers(omni, source, samples):
    assert_answers_as_transformers(omni.conversation(), source, [clip(samples)])


def test_litert_lm_gives_the_same_replies(omni):
    """The replies are long, so that each depends on its picture or clip. Neither runtime resamples these pictures."""
    squares = [picture(mobilenet.SIDE, mobilenet.SIDE, seed) for seed in (0, 2)]
    media = [*squares, clip(3072, seed=1), clip(3073, seed=1), clip(31 * RATE)]
    options = short_reply(omni) | {"regex": "[0-9]{48}", "frequency_penalty": 0.3}
    expected = [omni.conversation().send([medium], **options).text for medium in media]
    assert len(set(expected)) == len(media)
    with in_litert_lm(omni.path) as phone:
        assert [phone.conversation().send([medium], **options).text for medium in media] == expected
    assert_same_chat(omni.path, [["Who is", squares[0], "there?"], [clip(), "and", squares[1]], "Is it raining?"])


def test_litert_lm_gives_the_same_replies_about_pictures_in_int8(source, load):
    """So deep a tower magnifies the last bit of a colour, so both runtimes must scale the pixels alike."""
    engine = load(source, quantize="int8")
    squares = [picture(mobilenet.SIDE, mobilenet.SIDE, seed) for seed in (0, 3, 4)]
    options = {"regex": "[0-9]{32}", "frequency_penalty": 0.3}
    expected = [engine.conversation().send([square], **options).text for square in squares]
    with in_litert_lm(engine.path) as phone:
        assert [phone.conversation().send([square], **options).text for square in squares] == expected


def test_hard_tokens_have_their_own_embeddings_and_the_table_is_still_stored_once(omni, source):
    ids = [*random_ids(5), *range(omni.vocabulary_size - 2 * HARD_TOKENS - 1, omni.vocabulary_size)]
    with torch.no_grad():
        assert_close(omni.session().logits(ids), reference_model(source)(torch.tensor([ids])).logits[0].numpy())
    decoder = FAMILIES["gemma3n"](Checkpoint(source)).decoder
    assert decoder.head is decoder.embedding.table


def test_calibration_takes_a_text_through_the_streams_as_transformers_does(tmp_path):
    needs_transformers("5.21", "fails on an id past Gemma 3n's per-layer table")
    source = save_published(tmp_path / "source", "Gemma 3n", altup_num_inputs=3, altup_correct_scale=False)
    decoder = FAMILIES["gemma3n_text"](Checkpoint(source)).decoder
    ids = np.array(random_ids(40), np.int32)
    state = {STREAM: embed_ids(decoder.embedding, ids)}
    for index in range(len(decoder.blocks)):
        state, _ = BlockGraph(decoder, index, len(ids)).run(ids, state)
    model = reference(source).model
    with torch.no_grad():
        expected = model(torch.tensor([ids.tolist()])).last_hidden_state
        assert_close(model.norm(torch.tensor(state[STREAM])), expected)


@pytest.mark.parametrize(
    ("part", "changes"),
    [
        ("text_config", {"altup_active_idx": 1}),
        ("text_config", {"activation_sparsity_pattern": [1, 0, 0, 0]}),
        ("audio_config", {"conf_attention_context_right": 2}),
        ("audio_config", {"vocab_offset": 300}),
        ("vision_config", {"architecture": "mobilenetv5_base"}),
        ("vision_config", {"model_args": mobilenet.ARGUMENTS | {"pad_type": "valid"}}),
    ],
    ids=str,
)
def test_a_setting_that_is_not_implemented_is_refused(tmp_path, source, load, part, changes):
    config = shutil.copytree(source, tmp_path / "source") / "config.json"
    edit_json(config, **{part: json.loads(config.read_text())[part] | changes})
    with pytest.raises(edge.CheckpointError, match=f"{part}.{next(iter(changes))}"):
        load(config.parent)


def test_a_drafter_is_refused(source, checkpoint, load):
    with pytest.raises(edge.UsageError, match="AltUp takes no drafter"):
        load(source, drafter=checkpoint)
