"""What an output may replace, and who may read it."""

import dataclasses
import json
import os
import shutil
import stat

import numpy as np
import pytest
import soundfile

import converters
import edge
from edge import disk_cache
from edge.chat.serialization import CHAT_FILE
from edge.cli.main import _edge
from edge.media import recording
from edge.speech.spoken import Speech
from edge.storage.files import replacing
from tests.support.paths import FIXTURES

WHISPER = FIXTURES / "format-1/whisper.litertlm"
SOUND = np.sin(np.arange(4800, dtype=np.float32) / 9) / 2
SPEECH = Speech(SOUND, 24_000, "Hello.", [], "stop", False, None)
TRANSCRIPT = edge.Transcript("Hi. Bye.", "en", (edge.Segment(0, 1, "Hi."), edge.Segment(1, 2, "Bye.")))


def command(*words):
    _edge.main(list(map(str, words)), standalone_mode=False)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def clip(tmp_path):
    soundfile.write(tmp_path / "clip.wav", SOUND, 16_000)
    return tmp_path / "clip.wav"


@pytest.fixture
def writers(checkpoint, engine, clip):
    """For each kind of output, a function that writes one."""
    return {
        "bundle": lambda path: converters.convert(checkpoint, path, quantize="none"),
        "chat": engine.conversation().save,
        "speech": SPEECH.save,
        "transcript": lambda path: command("transcribe", WHISPER, clip, "-o", path, "--threads", 1),
    }


@pytest.fixture
def files(checkpoint, bundle, engine, clip, tmp_path):
    """The bytes of files of many kinds, each with the kind of output that may replace it."""
    engine.conversation().save(tmp_path / "a.chat")
    soundfile.write(tmp_path / "stereo.wav", np.stack([SOUND, SOUND], 1), 24_000)
    with soundfile.SoundFile(tmp_path / "tagged.flac", "w", 24_000, 1) as sound:
        sound.title = "Interview"
        sound.write(SOUND)
    others = [checkpoint / "model.safetensors", checkpoint / "config.json", clip]
    others += [tmp_path / "stereo.wav", tmp_path / "tagged.flac"]
    return [
        ("bundle", bundle.read_bytes()),
        ("chat", (tmp_path / "a.chat").read_bytes()),
        ("chat", (FIXTURES / "format-1/gemma4.chat").read_bytes()),
        *(("speech", recording.encode_samples(SOUND, 24_000, form)) for form in ("wav", "flac", "mp3", "opus")),
        ("transcript", b"Hi. Bye.\n"),
        ("transcript", TRANSCRIPT.srt().encode()),
        ("transcript", json.dumps(dataclasses.asdict(TRANSCRIPT)).encode()),
        *((None, path.read_bytes()) for path in others),
        *((None, text) for text in (b"# Notes\n\nMy only copy.\n", b'{"text": "mine"}\n', b"a-key")),
    ]


@pytest.mark.parametrize("kind", ["bundle", "chat", "speech", "transcript"])
def test_an_output_replaces_only_its_own_kind_or_an_empty_file(writers, files, tmp_path, kind):
    path, link = tmp_path / "file.wav", tmp_path / "link.wav"
    link.symlink_to(path)
    for found, data in [*files, (kind, b"")]:
        path.write_bytes(data)
        before = path.stat().st_ino
        if found == kind:
            writers[kind](link)
            assert path.stat().st_ino != before
        else:
            with pytest.raises(edge.UsageError, match=r"link\.wav exists and is not"):
                writers[kind](link)
            assert path.read_bytes() == data


def test_bare_samples_are_known_by_their_name(checkpoint, tmp_path):
    for _ in range(2):
        SPEECH.save(tmp_path / "a.pcm")
    (tmp_path / "link.pcm").symlink_to(shutil.copy(checkpoint / "model.safetensors", tmp_path))
    with pytest.raises(edge.UsageError, match="exists and is not"):
        SPEECH.save(tmp_path / "link.pcm")


def test_the_commands_refuse_before_they_look_for_the_model(editable, clip):
    weights = editable / "model.safetensors"
    for words in (
        ["run", "missing", "--prompt", "a", "--save", weights],
        ["convert", "missing", "-o", weights],
        ["transcribe", "missing", clip, "-o", weights],
        ["speak", "missing", "--text", "Hello.", "-o", clip],
    ):
        with pytest.raises(edge.UsageError, match="exists and is not"):
            command(*words)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_kept_even_if_it_is_of_the_outputs_kind(tmp_path, link):
    SPEECH.save(voice := tmp_path / "voice.wav")
    link(voice, tmp_path / "out.wav")
    with pytest.raises(edge.UsageError, match="is the voice itself"):
        command("speak", "missing", "--text", "Hello.", "--voice", voice, "-o", tmp_path / "out.wav")


def test_a_file_that_takes_the_name_during_the_work_is_kept(checkpoint, tmp_path):
    path = tmp_path / "out.bundle"
    with pytest.raises(edge.UsageError, match="exists and is not a bundle"):
        converters.convert(checkpoint, path, progress=lambda *_: path.write_text("mine"))
    assert path.read_text() == "mine"
    assert list(tmp_path.iterdir()) == [path]


def test_a_users_file_in_the_caches_folder_is_kept(checkpoint, home):
    home.mkdir()
    (home / "mine.bundle").write_text("mine")
    with pytest.raises(edge.UsageError, match="exists and is not a bundle"):
        converters.convert(checkpoint, home / "mine.bundle")


@pytest.mark.parametrize(
    ("kind", "expected"), [("bundle", 0o644), ("chat", 0o600), ("speech", 0o600), ("transcript", 0o600)]
)
def test_only_a_bundle_is_for_others_to_read(writers, tmp_path, kind, expected):
    writers[kind](path := tmp_path / "out.wav")
    assert mode(path) == expected
    path.chmod(0o644)
    writers[kind](path)
    assert mode(path) == expected


def test_the_draft_of_a_chat_is_private_over_a_looser_file(tmp_path):
    (path := tmp_path / "a.chat").touch(0o644)
    with replacing(path, CHAT_FILE) as draft:
        assert mode(draft) == 0o600


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("backend", ["cpu", "tflite"])
def test_the_caches_files_are_private_and_so_is_a_folder_that_we_make(checkpoint, home, exists, backend):
    if exists:
        home.mkdir()
    edge.Engine(checkpoint, backend=backend).close()
    assert mode(home) == (0o755 if exists else 0o700)
    assert {mode(path) for path in home.iterdir()} == {0o600}


def test_the_default_cache_is_closed_to_others_if_it_was_open(bundle, tmp_path, monkeypatch):
    monkeypatch.delenv("EDGE_HOME")
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda name: str(tmp_path / name))
    disk_cache.home().mkdir()
    edge.Engine(bundle).close()
    assert mode(tmp_path / "edge-lm") == 0o700


def test_a_chat_does_not_replace_a_model_in_the_cache(checkpoint, home):
    with edge.Engine(checkpoint) as cached:
        path = cached.path
    before = path.read_bytes()
    with edge.Engine(shutil.copy(path, home.parent)) as engine, pytest.raises(edge.UsageError, match="is not a"):
        engine.conversation().save(path)
    assert path.read_bytes() == before
