"""A server of several models and adapters, through OpenAI's client."""

import contextlib
import gc
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import torch

import converters
import edge
from edge import resolve
from edge.bundle.footprint import PROCESS_BYTES
from edge.server import lineup, memory, startup
from tests.edge.server.conftest import PATIENCE_S, Running
from tests.support.checkpoints import save_llama
from tests.support.lora import IDS, save_adapter
from tests.support.paths import ASSETS
from tests.support.server_access import BRIEF, CHAT, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client calls completions so

SETTINGS = {"threads": 1, "temperature": 0, "max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def trio(tmp_path_factory):
    """The bundles a, b and c, of one size and with weights of their own."""
    folder = tmp_path_factory.mktemp("trio")
    sources = {name: save_llama(folder / name, seed=seed) for seed, name in enumerate("abc", 1)}
    return [converters.convert(source, folder / f"{name}.litertlm") for name, source in sources.items()]


@pytest.fixture(scope="module")
def alone(trio):
    """The reply of each by itself."""
    replies = {}
    for path in trio:
        with edge.Engine(path, **SETTINGS) as engine:
            replies[path.stem] = engine.conversation().send("Who is there?").text
    assert len(set(replies.values())) == 3
    return replies


@pytest.fixture
def start():
    """Starts a server with `room` for that many models like its first."""
    with contextlib.ExitStack() as stack:

        def start(models, adapters=(), room=None, prefix_cache_mb=0, **settings):
            entries = lineup.resolve_entries(
                list(map(str, models)), adapters, lambda model, lora: resolve.resolve_model(model, lora=lora)
            )
            bound = room and PROCESS_BYTES + round((room + 0.5) * memory.model_bytes(entries[0].path, None))
            offers, pool = startup.prepare(entries, SETTINGS | {"prefix_cache_mb": prefix_cache_mb}, (), bound)
            stack.callback(pool.close)
            return stack.enter_context(contextlib.closing(Running((offers, pool), **settings)))

        yield start


def reply(server, model):
    completion = server.chat(model=model)
    assert completion.model == model
    return completion.choices[0].message.content


def loaded(server):
    return "".join(card.id for card in server.client.models.list() if card.loaded)


def test_the_loaded_models_share_what_is_left_of_the_bound_for_their_batches(start, trio):
    server = start(trio, room=2)
    pool = server.catalog.pool
    size = pool.engines[0].peak_bytes

    def budgets():
        return [pooled.engine._config.batch_cache_bytes / size for pooled in pool.engines if pooled.engine]

    assert budgets() == pytest.approx([1.5], abs=0.01)
    reply(server, pool.engines[1].name)
    assert budgets() == pytest.approx([0.25, 0.25], abs=0.01)


def hold_load(server, index):
    """Makes a model's load wait. Returns the events of its having begun, and for it to go on."""
    pooled = server.catalog.pool.engines[index]
    load, begun, go_on = pooled.load, threading.Event(), threading.Event()

    def held():
        begun.set()
        assert go_on.wait(PATIENCE_S)
        return load()

    pooled.load = held
    return begun, go_on


def test_each_name_gives_its_own_model_and_the_least_recently_used_leaves(start, trio, alone):
    server = start(trio, room=2)
    assert loaded(server) == "a"
    for name, after in [("b", "ab"), ("a", "ab"), ("c", "ac"), ("b", "bc"), ("a", "ab")]:
        assert (reply(server, name), loaded(server)) == (alone[name], after)


def test_an_unknown_name_is_refused_among_several_and_taken_by_one(start, trio, alone):
    server = start(trio)
    for ask in (lambda: server.chat(model="gpt-4"), lambda: server.client.models.retrieve("gpt-4")):
        with pytest.raises(openai.NotFoundError, match="has a, b, c") as refusal:
            ask()
        assert (refusal.value.code, refusal.value.param) == ("model_not_found", "model")
    assert server.request(CHAT, BRIEF | {"model": ["a"]})[1]["error"]["param"] == "model"
    assert loaded(server) == "a"
    assert start(trio[1:2]).chat(model="gpt-4").choices[0].message.content == alone["b"]


def test_each_route_takes_a_model_that_can_do_its_task(start, whisper, omni):
    server = start([f"whisper-1={whisper.path}", f"omni={omni.path}"])
    cards = [(card.id, card.tasks, card.input_modalities, card.loaded) for card in server.client.models.list()]
    assert cards == [
        ("whisper-1", ["transcription"], ["audio"], True),
        ("omni", ["chat", "completion"], ["text", "image", "audio"], False),
    ]
    assert server.request(CHAT, BRIEF)[1]["model"] == "omni"
    with pytest.raises(openai.BadRequestError, match="choose omni"):
        server.chat(model="whisper-1")
    clip = ("speech.flac", (ASSETS / "speech.flac").read_bytes())
    transcribe = server.client.audio.transcriptions.create
    assert transcribe(model="whisper-1", file=clip).text == whisper.transcribe(clip[1]).text
    with pytest.raises(openai.BadRequestError, match="choose whisper-1"):
        transcribe(model="omni", file=clip)
    with pytest.raises(openai.NotFoundError):
        transcribe(model="whisper-2", file=clip)


def test_a_model_in_use_stays_and_its_later_callers_wait_their_turn(start, trio, alone, gate):
    gate.open.set()
    server = start(trio, room=1)
    gate.open.clear()
    gate.reached.clear()
    begun, go_on = hold_load(server, 1)
    with ThreadPoolExecutor() as threads:
        replies = []
        for waiting, name in enumerate("aba"):
            replies.append(threads.submit(reply, server, name))
            server.wait_for(running=1, waiting=waiting)
        assert (loaded(server), begun.is_set()) == ("a", False)
        gate.open.set()
        assert begun.wait(PATIENCE_S)
        assert (loaded(server), replies[2].done()) == ("", False)
        go_on.set()
        assert [each.result() for each in replies] == [alone[name] for name in "aba"]


def test_a_load_holds_up_no_other_model_and_takes_no_slot(start, trio, alone):
    server = start(trio, parallel=1)
    begun, go_on = hold_load(server, 1)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(reply, server, "b")
        assert begun.wait(PATIENCE_S)
        assert reply(server, "a") == alone["a"]
        go_on.set()
        assert waiting.result() == alone["b"]


def test_a_caller_that_leaves_as_it_waits_makes_no_model_leave(start, trio, alone, gate):
    gate.open.set()
    server = start(trio, room=1)
    gate.open.clear()
    with ThreadPoolExecutor() as threads:
        running = threads.submit(reply, server, "a")
        server.wait_for(running=1)
        with contextlib.closing(server.begin(CHAT, BRIEF | {"model": "b"})):
            server.wait_for(running=1, waiting=1)
        server.wait_for(running=1)
        gate.open.set()
        assert running.result() == alone["a"]
    assert loaded(server) == "a"


def test_a_crowd_gets_the_right_replies_within_the_bound(start, trio, alone):
    server = start(trio, room=2)
    engines = server.catalog.pool.engines
    beside = []
    for pooled in engines:
        pooled.load = lambda load=pooled.load: beside.append(sum(bool(each.engine) for each in engines)) or load()
    names = "abccbacabbcaacbbacca"
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda name: reply(server, name), names)) == [alone[name] for name in names]
    assert max(beside) == 1


@pytest.mark.parametrize("mishap", ["removed", "replaced"])
def test_a_model_whose_file_has_changed_gives_a_503_and_the_others_go_on(start, trio, alone, tmp_path, caplog, mishap):
    path = shutil.copy2(trio[1], tmp_path / "b.litertlm")
    server = start([trio[0], path], room=1)
    path.unlink()
    if mishap == "replaced":
        shutil.copy(trio[2], path)
    with pytest.raises(openai.APIStatusError) as refusal:
        reply(server, "b")
    assert (refusal.value.status_code, refusal.value.code) == (503, "model_unavailable")
    assert str(path) in caplog.text
    assert str(path) not in str(refusal.value)
    assert reply(server, "a") == alone["a"]
    shutil.copy2(trio[1], path)
    assert reply(server, "b") == alone["b"]


def test_a_failure_after_a_load_leaves_no_request_waiting(start, trio, alone, monkeypatch, caplog):
    def fail(*_, **__):
        raise MemoryError("no room")

    server = start(trio, room=1)
    monkeypatch.setattr(edge.Engine, "update", fail)
    assert [reply(server, name) for name in "ba"] == [alone[name] for name in "ba"]
    assert "no room" in caplog.text


def test_nothing_keeps_a_dropped_model_alive(start, trio):
    server = start(trio, room=1, prefix_cache_mb=0.01)
    server.streamed(model="a")
    model = server.served.model
    parts = [weakref.ref(part) for part in (model, model.bundle, model.tokenizer, server.served.latest)]
    del model
    gc.disable()
    try:
        reply(server, "b")
        assert [part() for part in parts] == [None] * 4
    finally:
        gc.enable()


def test_the_memory_of_a_dropped_model_returns_to_the_system(bundle, tmp_path):
    source = save_llama(tmp_path / "wide", hidden_size=512, intermediate_size=4096, num_hidden_layers=2)
    wide = converters.convert(source, tmp_path / "wide.litertlm", quantize="none")
    bound = edge.inspect(wide).memory.peak.edge_lm
    with serving(bundle, wide, "--threads", "1", "--max-memory", str(bound)) as (process, client):

        def resident_after(model):
            client.chat.completions.create(model=model, **BRIEF)
            return psutil.Process(process.pid).memory_info().rss

        sizes = [resident_after(model) for model in ("float", "wide", "float", "wide", "float")]
    weights = wide.stat().st_size
    assert min(sizes[1::2]) - sizes[0] > 0.8 * weights
    assert max(sizes[::2]) - sizes[0] < 0.2 * weights


@pytest.fixture(scope="module")
def tuned(checkpoint, tmp_path_factory):
    """Six adapters, which is more than an engine keeps unasked, with PEFT's own continuation of `IDS` for each."""
    folder = tmp_path_factory.mktemp("tuned")
    expected = {}
    for seed, name in enumerate("uvwxyz"):
        model = save_adapter(checkpoint, folder / name, seed=seed, r=2 + seed % 2, lora_alpha=32)
        expected[name] = model(torch.tensor([IDS])).logits[0, -1].log_softmax(-1).max().item()
    return folder, converters.convert(checkpoint, folder / "base.litertlm", quantize="none", lora_rank=4), expected


def test_adapters_are_models_that_share_no_prefix(start, tuned, trio, engine, tmp_path):
    folder, base, expected = tuned
    for name in expected:
        shutil.copytree(folder / name, tmp_path / name)
    server = start([trio[0], base], [f"{name}={tmp_path / name}" for name in expected], prefix_cache_mb=10)
    cards = {card.id: card.parent for card in server.client.models.list()}
    assert cards == {"a": None, "base": None} | dict.fromkeys(expected, "base")

    def ask(name):
        completion = server.client.completions.create(model=name, prompt=IDS, max_tokens=1, logprobs=0)
        return completion.choices[0].logprobs.token_logprobs[0], completion.usage.prompt_tokens_details.cached_tokens

    plain = torch.tensor(engine.session().logits(IDS)[-1]).log_softmax(-1).max().item()
    assert ask("base") == (pytest.approx(plain, abs=1e-3), 0)
    for name in expected:  # they were read as the model loaded
        shutil.rmtree(tmp_path / name)
    for cached in (0, len(IDS) - 1):
        for name, logprob in expected.items():
            assert ask(name) == (pytest.approx(logprob, abs=1e-3), cached)
    assert ask("base") == (pytest.approx(plain, abs=1e-3), len(IDS) - 1)
    with pytest.raises(openai.NotFoundError):
        ask("q")


def test_an_adapter_chats_with_its_own_template_after_its_model_has_left(start, tuned, trio, tmp_path):
    folder, base, _ = tuned
    adapter = shutil.copytree(folder / "u", tmp_path / "u")
    (adapter / "chat_template.jinja").write_text("{% for m in messages %}Hear: {{ m.content }}{% endfor %}")
    gone = shutil.copytree(folder / "v", tmp_path / "v")
    with edge.Engine(base, **SETTINGS) as engine:
        expected = engine.conversation(lora=adapter).send("Who is there?")
        assert engine.detokenize(expected.prompt_ids).endswith("Hear: Who is there?")
    server = start([base, trio[0]], [f"u={adapter}", f"v={gone}"])
    server.catalog.pool.max_bytes = 0
    reply(server, "a")
    assert loaded(server) == "a"
    shutil.rmtree(gone)
    completion = server.streamed(model="u")
    assert completion.choices[0].message.content == expected.text
    assert completion.usage.prompt_tokens == len(expected.prompt_ids)
    with pytest.raises(openai.InternalServerError, match="v cannot be loaded") as refusal:
        reply(server, "v")
    assert (refusal.value.status_code, refusal.value.code) == (503, "model_unavailable")
