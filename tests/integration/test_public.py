"""All that the user docs show still exists. fixtures/public.txt records it; additions pass, and order is free."""

import ast
import builtins
import contextlib
import dataclasses
import http.client
import inspect
import json
import re
import subprocess
import time
from collections import defaultdict

import openai
import pytest
from click.testing import CliRunner

import converters
import edge
from edge.cli.main import _edge
from edge.decoding.options import Options
from edge.server.routes import speech
from tests.support.command import EDGE
from tests.support.paths import FIXTURES

WHISPER = FIXTURES / "format-1" / "whisper.litertlm"
CLIP = FIXTURES / "gemma4-omni" / "audio.wav"
PATIENCE_S = 60
BODIES = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True},
    "/v1/completions": {"prompt": "Hi", "logprobs": 1},
}


def read_record():
    """Gives the names of each subject, by section."""
    record = defaultdict(lambda: defaultdict(list))
    for line in (FIXTURES / "public.txt").read_text().splitlines():
        if line.startswith("["):
            section = record[line.strip("[]")]
        elif line and not line.startswith("#"):
            subject, _, names = line.partition(":")
            section[subject] += names.split()
    return record


RECORD = read_record()


def each(section):
    assert RECORD[section]
    return pytest.mark.parametrize(("subject", "names"), RECORD[section].items(), ids=list(RECORD[section]))


def find(dotted):
    package, name, *members = dotted.split(".")
    module = {"edge": edge, "converters": converters}[package]
    assert name in module.__all__
    found = getattr(module, name)
    return getattr(found, members[0]) if members else found


def has_key(value, dotted):
    for key in dotted.split("."):
        if isinstance(value, list) and value:
            value = value[0]
        if not isinstance(value, dict) or key not in value:
            return False
        value = value[key]
    return True


def missing_keys(value, names):
    return [name for name in names if not has_key(value, name)]


def command_output(*words):
    result = CliRunner().invoke(_edge, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


class ServerProcess:
    """A client of one `edge serve`, whose standard error goes to `log`."""

    def __init__(self, process, log):
        self.log = log
        deadline = time.monotonic() + PATIENCE_S
        while not (address := re.search(r":(\d+)/v1", log.read_text())):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline
            time.sleep(0.02)
        self.port = int(address[1])

    def request(self, method, path, body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)) as connection:
            connection.request(method, path, None if body is None else json.dumps(body))
            response = connection.getresponse()
            return response.status, response.read()

    def transcribe(self, **fields):
        with openai.DefaultHttpxClient(trust_env=False, verify=False) as client:  # loading certificates takes a while
            url = f"http://127.0.0.1:{self.port}/v1/audio/transcriptions"
            return client.post(url, data=fields, files={"file": CLIP.read_bytes()})


@pytest.fixture(scope="module")
def servers(bundle, tmp_path_factory):
    """A chat model's server and Whisper's, which start side by side."""
    with contextlib.ExitStack() as stack:
        started = {}
        for name, arguments in {"chat": [bundle, "--max-tokens", "1"], "whisper": [WHISPER]}.items():
            log = tmp_path_factory.mktemp("server") / "log.txt"
            command = [*EDGE, "serve", *arguments, "--host", "127.0.0.1", "--port", "0", "--threads", "1"]
            process = stack.enter_context(subprocess.Popen(command, stderr=stack.enter_context(log.open("w"))))
            stack.callback(process.terminate)
            started[name] = (process, log)
        yield {name: ServerProcess(*parts) for name, parts in started.items()}


@each("parameters")
def test_functions_take_their_parameters(subject, names):
    signature = inspect.signature(find(subject))
    parameters = {name: parameter for name, parameter in signature.parameters.items() if name != "self"}
    recorded = dict(name.partition("=")[::2] for name in names)
    order = list(recorded)
    positional = order[: order.index("*")] if "*" in order else order
    keywords = order[len(positional) + 1 :]

    assert list(parameters)[: len(positional)] == positional
    assert set(keywords) <= parameters.keys()
    # Binding fails if a parameter that is not on record has no default.
    inspect.Signature(list(parameters.values())).bind(*positional, **dict.fromkeys(keywords))
    for name, default in recorded.items():
        if default:
            assert parameters[name].default == ast.literal_eval(default)


@each("members")
def test_classes_have_their_members(subject, names):
    kind = find(subject)
    annotated = {name for base in kind.__mro__ for name in inspect.get_annotations(base)}
    assert set(names) - annotated - set(dir(kind)) == set()


@each("errors")
def test_errors_are_caught_as_their_bases(subject, names):
    for name in names:
        assert issubclass(find(subject), getattr(builtins, name, None) or getattr(edge, name))


@each("options")
def test_generation_options_exist(subject, names):
    assert set(names) - {option.name for option in dataclasses.fields(Options)} == set()


@each("flags")
def test_commands_have_their_flags(subject, names):
    text = command_output(*subject.split()[1:], "--help")
    # The first column of the help, since a description may name another flag.
    columns = re.findall(r"^  (-.*?)(?:  |$)", text, re.MULTILINE)
    assert set(names) - set(re.findall(r"-[\w-]+", " ".join(columns))) == set()


@each("json")
def test_commands_print_their_json_keys(subject, names, bundle, checkpoint, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("The ferry leaves the island at seven.")
    examples = tmp_path / "examples.csv"
    examples.write_text("prompt,completion\nWho?,Alice\n")
    arguments = {
        "eval": [bundle, "--data", examples, "--max-tokens", 2, "--threads", 1],
        "run": [bundle, "--prompt", "Hi", "--max-tokens", 1, "--logprobs"],
        "transcribe": [WHISPER, CLIP, "--threads", 1],
        "bench": [bundle, "-p", 4, "-d", 2, "--runs", 1],
        "inspect": [bundle],
        "check": [bundle, "--against", checkpoint, "--reference", "graph", "--text", text, "--threads", 1],
    }
    assert missing_keys(json.loads(command_output(subject, *arguments[subject], "--json")), names) == []


@each("routes")
def test_the_server_has_its_routes(subject, names, servers):
    _, models = servers["chat"].request("GET", "/v1/models")
    model = json.loads(models)["data"][0]["id"]
    for path in names:
        status, _ = servers["chat"].request(subject, path.replace("NAME", model))
        assert status == {"GET": 200, "POST": 400}[subject], path


@each("requests")
def test_the_server_knows_its_request_fields(subject, names, servers):
    """The server answers a field that it does not know too, but names it in a warning."""
    server = servers["chat"]
    for name, _, value in (name.partition("=") for name in names):
        status, answer = server.request("POST", subject, BODIES[subject] | {name: json.loads(value)})
        assert status == 200, answer
        assert repr(name) not in server.log.read_text()

    stranger = f"stranger{subject}"
    server.request("POST", subject, BODIES[subject] | {stranger: 1})
    assert repr(stranger) in server.log.read_text()


def test_the_server_reads_every_generation_option(servers):
    """Only a field that the server reads can be refused for its value."""
    path = "/v1/chat/completions"
    for name in RECORD["options"]["generation"]:
        status, answer = servers["chat"].request("POST", path, BODIES[path] | {name: [{"no": "such value"}]})
        assert status == 400, name
        assert json.loads(answer)["error"]["code"] not in ("unknown_parameter", "unsupported_parameter"), name


@each("forms")
def test_the_server_reads_its_form_fields(subject, names, servers):
    for name, _, value in (name.partition("=") for name in names):
        assert servers["whisper"].transcribe(**{name: value}).status_code == 200, name
        assert servers["whisper"].transcribe(**{name: "no such value"}).status_code == 400, name


@each("speech")
def test_the_speech_route_declares_its_fields(subject, names):
    """No Chatterbox is small enough to serve here, so this reads the declarations. tests/speech sends the requests."""
    declared = {name for value in vars(speech).values() for name in getattr(value, "__struct_fields__", ())}
    assert set(names) - declared == set()


@each("responses")
def test_the_server_answers_with_its_keys(subject, names, servers):
    if subject == "/v1/audio/transcriptions":
        answer = servers["whisper"].transcribe(response_format="verbose_json").content
    elif subject in BODIES:
        _, answer = servers["chat"].request("POST", subject, BODIES[subject])
    else:
        _, answer = servers["chat"].request("GET", subject)
    assert missing_keys(json.loads(answer), names) == []
