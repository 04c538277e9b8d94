"""Stored responses: going on from one, reading and deleting it, and the store's bound."""

import openai
import pytest

from edge.prompt.content import text_of
from edge.server.responses.store import ResponseStore
from tests.edge.server.conftest import user
from tests.edge.server.responses.conftest import TOOL, whole
from tests.support.dialects import OSLO, hermes, turns
from tests.support.server_requests import ASK

BRIEF = {"max_output_tokens": 4}


def test_a_response_goes_on_from_all_earlier_turns_but_not_from_their_instructions(server, respond):
    first = respond(server, "Hello", instructions="Be brief.", **BRIEF)
    second = respond(server, "Où?", previous_response_id=first.id, **BRIEF)
    server.client.responses.delete(first.id)
    got = respond(server, previous_response_id=second.id, **BRIEF)
    expected = whole(server, [user("Hello"), *first.output, user("Où?"), *second.output, user(ASK)], **BRIEF)
    assert (got.output_text, got.usage.input_tokens) == (expected.output_text, expected.usage.input_tokens)
    assert got.previous_response_id == second.id


def test_a_call_is_answered_by_its_response_or_by_a_reference_to_its_item(qwen, script):
    script(turns(qwen.engine, hermes(OSLO), "Grey.", "Grey."))
    first = whole(qwen, tools=[TOOL])
    (call,) = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "grå"}
    whole(qwen, [result], tools=[TOOL], previous_response_id=first.id)
    seen = qwen.served.latest.messages
    assert (seen[1]["tool_calls"][0]["function"], seen[2]["content"]) == (OSLO, "grå")
    reference = {"type": "item_reference", "id": call.id}
    whole(qwen, [user(ASK), reference, result], tools=[TOOL])
    assert qwen.served.latest.messages == seen
    with pytest.raises(openai.BadRequestError, match="for the second time"):
        whole(qwen, [user(ASK), reference, {"id": call.id}])


@pytest.mark.parametrize("nothing", [None, []])
def test_with_no_input_a_response_that_was_cut_off_is_continued_as_one_turn(server, engine, script, nothing):
    script(engine.tokenize("Près d") + turns(engine, "u lac", "Oui."))
    first = whole(server, max_output_tokens=len(engine.tokenize("Près d")))
    second = whole(server, nothing, previous_response_id=first.id, user="alice", top_logprobs=2)
    assert (first.status, second.output_text) == ("incomplete", "u lac")
    assert (second.user, second.top_logprobs) == ("alice", 2)
    whole(server, "Où?", previous_response_id=second.id)
    assert [text_of(message["content"]) for message in server.served.latest.messages[1:3]] == ["Près du lac", "Où?"]


def assert_is_not_stored(client, response):
    for attempt in (client.responses.retrieve, client.responses.delete):
        with pytest.raises(openai.NotFoundError, match="there is no response"):
            attempt(response.id)
    with pytest.raises(openai.NotFoundError, match="not stored"):
        client.responses.create(model="any", input=[user(ASK), {"id": response.output[0].id}])
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(model="any", input=ASK, previous_response_id=response.id)
    assert (refusal.value.code, refusal.value.param) == ("previous_response_not_found", "previous_response_id")


def test_a_response_can_be_read_until_it_is_deleted_and_only_with_its_key(server, respond):
    response = respond(server, **BRIEF)
    assert_is_not_stored(server.client.with_options(api_key="another"), response)
    assert server.client.responses.retrieve(response.id).to_dict() == response.to_dict()
    with pytest.raises(openai.BadRequestError, match="given whole"):
        server.client.responses.retrieve(response.id, stream=True)
    server.client.responses.delete(response.id)
    assert_is_not_stored(server.client, response)


def test_a_response_is_not_stored_if_its_request_says_so(server):
    response = whole(server, store=False, **BRIEF)
    assert response.store is False
    assert_is_not_stored(server.client, response)


def test_the_store_keeps_to_its_bound_by_dropping_what_was_used_longest_ago():
    store = ResponseStore(most_bytes=350_000)

    def add(name, size=100_000):
        return store.add("me", {"id": name, "output": [], "instructions": "x" * size}, [])

    assert all(map(add, "abc"))
    assert store.find("me", "a")
    assert add("d")
    assert not add("e", size=350_000)
    assert store.remove("me", "c")
    assert add("f")
    assert [name for name in "abcdef" if store.find("me", name)] == ["a", "d", "f"]
