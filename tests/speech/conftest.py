import importlib.util

import pytest

import converters
import edge

# Only `make test-speech` has the reference. If it lost it, it would find no tests, and so fail.
collect_ignore_glob = [] if importlib.util.find_spec("chatterbox") else ["test_*.py"]


@pytest.fixture(scope="session")
def makers(tmp_path_factory):
    """The makers' whole pipeline, and the `folder` that holds its checkpoint."""
    from chatterbox.models.tokenizers import EnTokenizer
    from chatterbox.tts import ChatterboxTTS

    from tests.speech import checkpoint, reference

    t3, s3gen, voice = checkpoint.t3(), reference.s3gen(), checkpoint.voice(1)
    folder = checkpoint.save(tmp_path_factory.mktemp("chatterbox"), t3, s3gen, voice)
    pipeline = ChatterboxTTS(t3, s3gen, None, EnTokenizer(str(folder / "tokenizer.json")), "cpu", voice)
    pipeline.folder = folder
    return pipeline


@pytest.fixture(scope="session")
def speaking_bundle(makers, tmp_path_factory):
    return converters.convert(makers.folder, tmp_path_factory.mktemp("speaking") / "float.litertlm", quantize="none")


@pytest.fixture(scope="session")
def speaker(speaking_bundle):
    with edge.Engine(speaking_bundle) as engine:
        yield engine
