"""Our bundles in LiteRT-LM, the runtime of Android and iOS apps."""

import pytest
from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

import edge
from edge.bundle.container import Bundle, Kind
from tests.support.checkpoints import TEMPLATE, edit_json, save_llama, save_tokenizer
from tests.support.completions import QUESTIONS, completion
from tests.support.litert_lm import bare_engine, chat_in_litert_lm, in_litert_lm, printable
from tests.support.templates import T6_TEMPLATE


@pytest.mark.parametrize(
    "options",
    [{}, {"separate_embedder": True}, {"quantize": "int8"}, {"quantize": "int4"}, {"context": 300}],
    ids=str,
)
def test_a_completion_is_the_same_as_here(checkpoint, load, options):
    engine = load(checkpoint, **options)
    with in_litert_lm(engine.path) as phone:
        for prompt in QUESTIONS:
            assert completion(phone, prompt) == completion(engine, prompt)


@pytest.mark.parametrize("template", [TEMPLATE, "{{ bos_token }}" + TEMPLATE, T6_TEMPLATE], ids=["plain", "bos", "t6"])
def test_the_bundled_template_gives_the_same_reply_as_here(editable, load, template):
    save_tokenizer(editable, template=template, adds_start=True)
    engine = load(editable)
    reply = engine.conversation().send(QUESTIONS[0], max_tokens=12)
    (text,) = chat_in_litert_lm(engine.path, QUESTIONS[:1], max_tokens=12)
    assert printable(text) == printable(engine.detokenize(reply.token_ids)) != ""


@pytest.mark.parametrize("context", [40, 100, 300])
def test_an_app_can_choose_a_smaller_context(engine, context):
    with in_litert_lm(engine.path, context=context) as phone:
        assert completion(phone, QUESTIONS[0]) == completion(engine, QUESTIONS[0])
        with pytest.raises(edge.ContextError):
            completion(phone, " ferry" * (context + 1))


def test_the_placeholder_length_divides_no_other_dimension(tmp_path, load):
    engine = load(save_llama(tmp_path / "source", intermediate_size=2 * 131), context=128)
    with in_litert_lm(engine.path, context=64) as phone:
        assert completion(phone, QUESTIONS[0]) == completion(engine, QUESTIONS[0])


def test_sampling_defaults_reach_it(editable, load, engine):
    edit_json(editable / "generation_config.json", do_sample=True, temperature=3.0, top_k=0)
    drawn = {}
    with bare_engine(load(editable).path) as bare:
        for question in QUESTIONS:
            with bare.create_session(apply_prompt_template=False, max_output_tokens=8) as session:
                session.run_prefill([question])
                drawn[question] = printable(session.run_decode().texts[0])
    assert any(drawn.values())  # a draw may have only stray bytes
    assert all(text != completion(engine, question) for question, text in drawn.items())


def test_top_k_off_is_stored_as_a_k_that_its_gpu_sampler_can_finish(editable, load):
    edit_json(editable / "generation_config.json", do_sample=True, top_k=0)
    bundle = Bundle(load(editable).path)
    assert LlmMetadata.FromString(bytes(bundle.view(bundle.require(Kind.LLM_METADATA)))).sampler_params.k == 256


def test_an_earlier_reply_may_have_the_role_that_the_kotlin_api_gives_it(engine):
    history = [{"role": "user", "content": QUESTIONS[0]}, {"role": "model", "content": "Alice."}]
    with bare_engine(engine.path) as phone, phone.create_conversation(messages=history) as chat:
        assert "<|turn|>assistant\nAlice.<|end|>\n" in chat.render_message_to_string(QUESTIONS[2])
