"""External weights in each kind of model, through the commands, in LiteRT-LM and through Google's builder."""

import numpy as np
import pytest
import soundfile

import converters
import edge
from edge.bundle import external, names
from tests.support import jobs
from tests.support.assistants import save_assistant
from tests.support.cases import CASES
from tests.support.checkpoints import reference, save_llama
from tests.support.command import edge_command, edge_json
from tests.support.completions import QUESTIONS, completion
from tests.support.eagles import random_head
from tests.support.external import both_forms, externalised, through_googles_builder, weights_sections
from tests.support.foreign import assert_gives_recorded_logprobs, fixture, recorded
from tests.support.litert_lm import bare_engine, chat_in_litert_lm, in_litert_lm
from tests.support.multimodal import OMNI, RATE, picture, waveform
from tests.support.released import SMALL


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


def completions(engine):
    with engine:
        return [completion(engine, prompt) for prompt in QUESTIONS]


@pytest.mark.parametrize("case", ["Llama with biases", "adapter inputs", "Idefics 3", "Gemma 4", "Whisper"])
def test_each_graph_gives_the_bits_of_the_ordinary_form(case, tmp_path):
    save, options, work = CASES[case]
    paths = both_forms(save(tmp_path / "source"), tmp_path, **options)
    for job in work:
        for backend in ("cpu", "tflite"):
            expected, found = (jobs.run(job, path, backend, threads=1) for path in paths)
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "none"},
        {"quantize": "int8"},
        {"quantize": "int4"},
        {"quantize": "none", "separate_embedder": True},
        {"quantize": "int4", "separate_embedder": True},
        {"kv_cache_type": "int8"},
    ],
    ids=str,
)
def test_litert_lm_completes_as_with_the_ordinary_form_also_after_googles_builder(tied, tmp_path, options):
    ordinary, ours = both_forms(tied, tmp_path, **options)
    expected = completions(in_litert_lm(ordinary))
    repacked = through_googles_builder(ours, tmp_path / "repacked.litertlm")
    assert weights_sections(repacked).keys() == weights_sections(ours).keys()
    assert completions(in_litert_lm(ours)) == expected
    assert completions(in_litert_lm(repacked)) == expected
    np.testing.assert_array_equal(jobs.run("short", repacked, "cpu"), jobs.run("short", ordinary, "cpu"))


def test_an_eagle_head_drafts_as_in_the_ordinary_form(checkpoint, tmp_path):
    head = random_head(reference(checkpoint)).save(tmp_path / "head")
    found = []
    for path in both_forms(checkpoint, tmp_path, drafter=head):
        with edge.Engine(path, threads=1, max_tokens=24, ignore_eos=True) as engine:
            reply = engine.session().generate(QUESTIONS[0], speculate="eagle", draft_tokens=3)
        assert reply.stats.drafted_tokens
        with in_litert_lm(path) as phone:
            found.append((reply.token_ids, reply.stats.accepted_tokens, completion(phone, QUESTIONS[0])))
    assert found[1] == found[0]


def test_litert_lm_reads_the_weights_of_every_graph_that_is_listed_for_it(tmp_path):
    picture(108, 84).pixels.save(tmp_path / "a.png")
    soundfile.write(tmp_path / "a.wav", waveform(RATE + 80), RATE, "FLOAT")
    paths = both_forms(OMNI, tmp_path, quantize="none", context=512, drafter=save_assistant(tmp_path / "assistant"))
    assert weights_sections(paths[1]).keys() == external.LITERT_LM_GRAPHS
    message = [tmp_path / "a.png", tmp_path / "a.wav", "Who is there?"]
    expected, found = (chat_in_litert_lm(path, [message], max_tokens=12) for path in paths)
    assert found == expected != [""]


def test_litert_lm_does_not_read_them_for_the_end_of_a_picture(tmp_path, monkeypatch, capfd):
    """If a later version does, that graph may join LITERT_LM_GRAPHS."""
    monkeypatch.setattr(external, "LITERT_LM_GRAPHS", {names.END_OF_VISION})
    monkeypatch.setattr("converters.graph.external._ANYWHERE", {("RESHAPE", 0)})
    monkeypatch.chdir(tmp_path)
    path = converters.convert(OMNI, tmp_path / "b.litertlm", context=512, external_weights=True)
    with pytest.raises(RuntimeError):
        bare_engine(path)
    assert "Failed to open tflite_weights" in capfd.readouterr().err


def test_nor_for_a_dynamic_decoder(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    path = externalised(fixture("llama-dynamic"), tmp_path / "b.litertlm")
    assert not edge.inspect(path).litert_lm.runs
    with pytest.raises(RuntimeError):
        bare_engine(path)
    assert "Failed to open tflite_weights" in capfd.readouterr().err


@pytest.mark.parametrize("weights_first", [False, True])
@pytest.mark.parametrize(
    ("name", "graphs"), [("llama-magic", ["prefill_decode"]), ("llama-embedder", ["prefill_decode", "embedder"])]
)
def test_googles_exports_give_the_recorded_text_in_both_runtimes(tmp_path, name, graphs, weights_first):
    path = externalised(fixture(name), tmp_path / "b.litertlm", graphs=graphs, weights_first=weights_first)
    case = recorded(name)["chat_case"]
    question = case["messages"][0]["content"]
    assert chat_in_litert_lm(path, [question], max_tokens=16) == [case["official_text"]]
    with edge.Engine(path, threads=1) as engine:
        assert engine.conversation().send(question, max_tokens=16).text.removesuffix(";") == case["official_text"]
    found, expected = (edge.inspect(each) for each in (path, fixture(name)))
    assert (found.quantization, found.memory) == (expected.quantization, expected.memory)


@pytest.mark.parametrize("name", ["llama-static", "llama-dynamic", "lfm2-conv"])
def test_googles_other_exports_give_the_answers_of_transformers(tmp_path, name):
    assert_gives_recorded_logprobs(externalised(fixture(name), tmp_path / "b.litertlm"), name)


def test_the_commands_convert_inspect_and_check_it(checkpoint, tmp_path):
    path = tmp_path / "b.litertlm"
    edge_command("convert", checkpoint, "-o", path, "--quantize", "none", "--external-weights")
    assert "tf_lite_prefill_decode weights" in edge_command("inspect", path, "--verify")[0]
    report = edge_json("check", path, "--against", checkpoint)
    assert report["failures"] == []
    assert report["litert_lm"]["agrees"] is True


@pytest.mark.models
def test_smollm2_chats_as_in_the_ordinary_form_in_both_runtimes(tmp_path):
    questions = ["My name is Zoë and I live in São Paulo. Greet me by name.", "Where do I live?"]
    paths = both_forms(SMALL, tmp_path)
    for runtime in ("edge", "litert-lm"):
        replies = []
        for path in paths:
            with edge.Engine(path, runtime=runtime, threads=1, max_tokens=32) as engine:
                chat = engine.conversation()
                replies.append([chat.send(question).text for question in questions])
        assert replies[0] == replies[1]
        assert not "".join(replies[1]).isascii()
