"""A trained EAGLE head drafts what torch would, is often right, and changes no reply."""

import itertools
from array import array
from types import SimpleNamespace

import pytest
import torch

import converters
import edge
from edge.decoding.options import Options
from edge.executor import Executor, GraphSet
from edge.speculative.eagle import EagleDrafter
from edge.speculative.eagle_head import EagleCache, EagleHead
from tests.support.checkpoints import assert_close, random_ids, reference
from tests.support.command import edge_command, edge_json
from tests.support.drafting import assert_same
from tests.support.eagles import TAPS, TEXT, random_head, trained_head, trained_model
from tests.support.families import SWITCH, save_published
from tests.support.multimodal import picture, reference_inputs, reference_model, save_idefics3

PROMPT = TEXT[:9]
TREE = [[0, 0, 0, 0, 0], [0, 1, 0], [0, 0, 1], [1, 0, 0], [1, 1], [2, 0], [5]]
GROWN, FIXED = {"speculate": "eagle", "draft_tokens": 12}, {"draft_tree": TREE}
COMMON = {"ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return folder, trained_model(folder)


@pytest.fixture(scope="module", params=["first", "third"])
def trained(request, teacher, tmp_path_factory):
    (source, model), folder = teacher, tmp_path_factory.mktemp(request.param)
    head = trained_head(model, request.param == "third")
    saved = head.save(folder / "head")
    paths = (converters.convert(source, folder / name, drafter=saved, quantize=name) for name in ("none", "int8"))
    with edge.Engine(next(paths), threads=1) as exact, edge.Engine(next(paths), threads=1) as rounded:
        yield SimpleNamespace(source=source, saved=saved, head=head, none=exact, int8=rounded)


@pytest.fixture
def audit(monkeypatch):
    """From then on, holds the first guess of each draft's first two levels to torch's."""
    real = EagleDrafter.guesses

    def audit(head, states=lambda ids: None):
        def guesses(self, executor, ids, options):
            for depth, level in enumerate(real(self, executor, ids, options)):
                if depth < 2:
                    *path, token = level[0].path
                    chances = head.logits_after(list(ids), path, states(list(ids))).softmax(0)
                    assert_close([level[0].confidence, chances[head.token_ids == token].item()], chances.max().item())
                yield level

        monkeypatch.setattr(EagleDrafter, "guesses", guesses)

    return audit


def compare(engine, prompt=PROMPT, drafts=GROWN, **options):
    first, second = engine.session(), engine.session()
    plain = first.generate(prompt, speculate="off", **COMMON, **options)
    reply = second.generate(prompt, **drafts, **COMMON, **options)
    assert_same(reply, plain, second, first)
    return reply.stats


def levels(engine, ids, **options):
    executor = Executor(engine._model.decoder)
    executor.prefill(ids[:-1])
    return EagleDrafter(EagleHead(executor.decoder)).guesses(executor, array("i", ids), Options().overridden(options))


def ranked(head, ids, path):
    """The tokens after a path, from the likeliest down, with their probabilities."""
    chances, indices = head.logits_after(ids, path).softmax(0).sort(descending=True)
    return list(zip(head.token_ids[indices].tolist(), chances.tolist(), strict=True))


def assert_guesses(level, expected):
    assert {guess.path for guess in level} == expected.keys()
    assert_close([guess.confidence for guess in level], [expected[guess.path] for guess in level])


def test_a_fixed_tree_has_the_tokens_of_those_ranks(trained):
    expected = {}
    for ranks in TREE:
        path = ()
        for rank in ranks:
            token, confidence = ranked(trained.head, PROMPT, path)[rank]
            expected[path := (*path, token)] = confidence
    assert_guesses([guess for level in levels(trained.none, PROMPT, **FIXED) for guess in level], expected)


def test_a_grown_tree_expands_the_likeliest_paths(trained):
    ids, parents = (TEXT * 3)[:62], {(): 1.0}  # the head's cache grows in the middle of the tree
    for level in itertools.islice(levels(trained.none, ids), 4):
        children = {(*path, token): p for path in parents for token, p in ranked(trained.head, ids, path)[:4]}
        assert_guesses(level, children)
        chances = {path: parents[path[:-1]] * p for path, p in children.items()}
        parents = {path: chances[path] for path in sorted(chances, key=chances.get)[-4:]}


@pytest.mark.parametrize("drafts", [GROWN, FIXED], ids=["grown", "fixed"])
@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_deep_and_side_paths_are_accepted(trained, monkeypatch, quantize, drafts):
    real, kept = Executor.keep, []

    def keep(self, tree, node):
        kept.append((tree.depths[node], node != tree.depths[node]))
        real(self, tree, node)

    monkeypatch.setattr(Executor, "keep", keep)
    engine = getattr(trained, quantize)  # how well the head has learnt varies with torch's version, hence three prompts
    runs = [compare(engine, prompt, drafts, max_tokens=140) for prompt in (PROMPT, TEXT[14:23], TEXT[28:37])]
    assert sum(stats.accepted_tokens for stats in runs) == len(kept)
    assert runs[0].accepted_tokens > 70
    assert sum(sum(stats.accepted_lengths[4:]) for stats in runs) >= 3
    assert sum(side and depth > 1 for depth, side in kept) >= 3


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.5, "seed": 1, "repetition_penalty": 1.3},
        {"drafts": {"speculate": "eagle", "draft_tokens": 127}},
        {"drafts": {"draft_tree": [[0, 0], [120, 0]]}},  # past the third format's vocabulary
        {"drafts": {"draft_tokens": 3}},
    ],
    ids=["sampled", "widest", "high rank", "auto"],
)
def test_other_options_change_no_reply(trained, options):
    assert compare(trained.int8, TEXT[:2], max_tokens=20, **options).accepted_tokens > 0


def test_auto_asks_the_head_and_changes_no_reply(trained):
    with edge.Engine(trained.int8.path, threads=1) as engine:
        session = engine.session()
        reply = session.generate(PROMPT, max_tokens=30, **COMMON)
        assert session._core._drafters["eagle"]._cache.context_rows >= len(PROMPT)
        assert_same(reply, engine.session().generate(PROMPT, max_tokens=30, speculate="off", **COMMON))


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_the_head_follows_turns_forks_restores_rewinds_and_prefixes(trained, audit, tmp_path, quantize):
    engine, system = getattr(trained, quantize), f"Is it raining? {quantize}"
    if quantize == "none":
        audit(trained.head)
    chat, plain = engine.conversation(system=system), engine.conversation(system=system)

    def ask(chat, question):
        reply = chat.send(question, max_tokens=12, **GROWN, **COMMON)
        assert_same(reply, plain.send(question, max_tokens=12, speculate="off", **COMMON), chat, plain)
        assert reply.stats.accepted_tokens > 0
        return reply.stats

    ask(chat, "Who is there?")
    ask(chat, "The ferry leaves")
    ask(chat := chat.fork(), "and Alice counts")
    chat.save(tmp_path / "saved.chat")
    with edge.Engine(engine.path, threads=1) as other:
        ask(other.restore(tmp_path / "saved.chat"), "one, two")
    chat.rewind(-2)
    plain.rewind(-4)
    ask(chat, "and Alice asks")
    plain = engine.conversation(system=system)
    assert ask(engine.conversation(system=system), "Who is here?").cached_tokens > 10


def test_each_token_passes_through_the_head_once(trained, monkeypatch):
    real, rows = EagleCache.follow, []
    monkeypatch.setattr(EagleCache, "follow", lambda self, *given: rows.append(len(given[2])) or real(self, *given))
    session = trained.none.session()
    for more in (PROMPT, TEXT[20:30]):
        session.generate(more, max_tokens=20, **GROWN, **COMMON)
    assert session.position - 15 < sum(rows) < session.position


def test_a_reply_may_follow_candidates(trained):
    sessions = [trained.int8.session() for _ in range(2)]
    for session in sessions:
        session.candidates(PROMPT, 2, max_tokens=5, temperature=1, seed=0)
    plain = sessions[0].generate(max_tokens=20, speculate="off", **COMMON)
    assert_same(sessions[1].generate(max_tokens=20, **GROWN, **COMMON), plain, *sessions)


@pytest.mark.parametrize("drafts", [GROWN, FIXED], ids=["grown", "fixed"])
def test_drafts_run_to_the_end_of_the_context(trained, drafts):
    with edge.Engine(trained.int8.path, threads=1, context=45) as engine:
        stats = compare(engine, drafts=drafts)
    assert stats.decode_tokens == 45 - len(PROMPT) - 1
    assert stats.accepted_tokens > 15


def test_the_head_starts_again_past_the_rotary_switch(tmp_path, load, audit):
    source = save_published(tmp_path / "source", "Phi-4-mini")
    audit(head := random_head(reference(source)))
    engine = load(source, drafter=head.save(tmp_path / "head"))
    assert compare(engine, random_ids(SWITCH - 5), max_tokens=10).drafted_tokens > 20


def test_the_head_tells_one_picture_from_another(tmp_path, load, audit):
    source = save_idefics3(tmp_path / "source", do_image_splitting=False)
    head = random_head(reference_model(source), [0, 1], **{TAPS: [0, 1]})
    folder = head.save(tmp_path / "head")
    chat = load(source, drafter=folder).conversation()
    assert compare(load(source, drafter=folder, quantize="int8"), [picture(), "Who?"], max_tokens=9).drafted_tokens
    for image in (picture(seed=0), picture(seed=1)):
        plain = chat.fork()
        expected = plain.send([image, "Who?"], max_tokens=6, speculate="off", **COMMON)
        pixels = reference_inputs(source, plain.messages[:1])["pixel_values"]
        audit(head, lambda ids, pixels=pixels: head.states(torch.tensor([ids[:-1]]), pixel_values=pixels).detach())
        reply = chat.send([image, "Who?"], max_tokens=6, **GROWN, **COMMON)
        assert_same(reply, expected, chat, plain)
        assert reply.stats.drafted_tokens > 0
        chat.rewind(0)


def test_where_graphs_cannot_be_resized_the_head_drafts_a_chain_at_its_stored_sizes(trained, monkeypatch):
    plain = trained.none.session().generate(PROMPT, max_tokens=20, speculate="off")
    monkeypatch.setattr(GraphSet, "resizes", lambda *_: False)
    with edge.Engine(trained.none.path, threads=1) as engine:
        for drafts in (GROWN, FIXED):
            reply = engine.session().generate(PROMPT, max_tokens=20, **drafts)
            assert (reply.token_ids, reply.stats.accepted_tokens > 8) == (plain.token_ids, True)


@pytest.mark.parametrize("trained", ["third"], indirect=True)
def test_the_commands_convert_and_draft(trained, tmp_path):
    edge_command("convert", trained.source, "--drafter", trained.saved, "-o", path := tmp_path / "out.litertlm")
    reply = edge_json("run", path, "--prompt", "Who?", "--max-tokens", "20", "--json", "--draft-tree", str(TREE))
    assert reply["token_ids"] == trained.int8.conversation().send("Who?", max_tokens=20, speculate="off").token_ids
    assert reply["stats"]["accepted_tokens"] > 0
