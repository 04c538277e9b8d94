"""One caller learns nothing of another's requests from the server's caches."""

import base64

import openai
import pytest
import regex

import edge
from edge.executor.encoders import Tower
from edge.grammars import validation
from tests.edge.server.conftest import Running, user
from tests.support.multimodal import OMNI
from tests.support.server_access import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client calls completions so

SECRET = "The ferry leaves the island at seven, and Alice counts the boats. The code of the gate is 4821."
NAMES = ["user", "cache_salt", "safety_identifier", "prompt_cache_key", "extra_key"]
CALLERS = {
    "key": lambda name: {"extra_headers": {"Authorization": f"Bearer {name}"}},
    "azure key": lambda name: {"extra_headers": {"api-key": name}},
    **{field: lambda name, field=field: {"extra_body": {field: name}} for field in NAMES},
}


@pytest.fixture
def caching(bundle):
    with edge.Engine(bundle, threads=1) as engine:
        running = Running(engine)
        yield running
        running.close()


def cached(answer):
    return answer.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("route", ["chat", "streamed", "complete"])
def test_only_the_same_caller_gets_its_prefix_back(caching, route):
    ask = getattr(caching, route)
    assert cached(ask(SECRET, max_tokens=1)) == 0
    for kind, caller in CALLERS.items():
        answers = [ask(SECRET, max_tokens=1, **caller(name)) for name in ("alice", "bob", "alice")]
        assert list(map(cached, answers)) == [0, 0, answers[0].usage.prompt_tokens - 1], kind


def test_only_the_same_caller_gets_the_prefix_of_a_response_back(caching):
    def ask(name):
        return caching.client.responses.create(model="any", input=SECRET, max_output_tokens=1, user=name).usage

    usages = [ask(name) for name in ("alice", "bob", "alice")]
    assert [usage.input_tokens_details.cached_tokens for usage in usages] == [0, 0, usages[0].input_tokens - 1]


def test_the_scoring_of_an_echoed_prompt_leaves_nothing_for_the_engines_other_users(caching):
    fields = {"prompt": SECRET, "max_tokens": 1, "echo": True, "logprobs": 1, "user": "alice"}
    assert caching.request("/v1/completions", fields)[0] == 200
    assert caching.engine.session().generate(SECRET, max_tokens=1).stats.cached_tokens == 0


def test_a_picture_is_encoded_again_for_another_caller(serve, omni, monkeypatch):
    runs = []
    real = Tower.run
    monkeypatch.setattr(Tower, "run", lambda *arguments: runs.append(1) or real(*arguments))
    url = "data:image/png;base64," + base64.b64encode((OMNI.parent / "image.png").read_bytes()).decode()
    totals = []
    for name in ("alice", "bob", "alice"):
        serve(omni).chat([{"type": "image_url", "image_url": {"url": url}}], max_tokens=1, user=name)
        totals.append(len(runs))
    assert totals == [1, 2, 2]


def test_a_tools_schema_is_checked_again_for_another_caller(serve, dialects, monkeypatch):
    checks = []
    real = validation._draft_of
    monkeypatch.setattr(validation, "_draft_of", lambda schema: checks.append(1) or real(schema))
    tool = {"type": "function", "function": {"name": "open", "parameters": {"description": SECRET}}}
    totals = []
    for name in ("alice", "bob", "alice"):
        serve(dialects("qwen3")[1]).chat(tools=[tool], max_tokens=1, user=name)
        totals.append(len(checks))
    assert totals == [2, 4, 4]


def test_a_pattern_takes_as_much_work_for_the_second_caller_that_sends_it(server, monkeypatch):
    compiled = []
    real = regex.compile
    monkeypatch.setattr(regex, "compile", lambda *given, **how: compiled.append(real(*given, **how)) or compiled[-1])
    for name in ("alice", "bob"):
        server.chat(max_tokens=1, user=name, extra_body={"json_schema": {"pattern": r"^4821\p{Greek}$"}})
    half = len(compiled) // 2
    assert [one.pattern for one in compiled[:half]] == [one.pattern for one in compiled[half:]]
    assert len(set(map(id, compiled))) == len(compiled) > 0


def test_an_empty_salt_is_refused(server):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.chat(extra_body={"cache_salt": ""})
    assert refusal.value.param == "cache_salt"


@pytest.mark.models
def test_guesses_at_a_code_get_no_hint_from_a_real_model():
    with serving("HuggingFaceTB/SmolLM2-135M-Instruct", "--max-tokens", "1") as (_, client):

        def guess(code, key):
            messages = [user(SECRET.replace("4821", code))]
            return cached(client.with_options(api_key=key).chat.completions.create(model="any", messages=messages))

        guess("4821", "alice")
        assert [guess(code, f"guesser-{code}") for code in ("4000", "4800", "4820", "4821")] == [0] * 4
        assert guess("4000", "alice") < guess("4800", "alice") < guess("4821", "alice")
