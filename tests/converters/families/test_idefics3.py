"""SmolVLM's architecture with its tiling, in float, against transformers."""

import pytest

import converters
import edge
from tests.support.multimodal import assert_answers_as_transformers, picture, save_idefics3


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_idefics3(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="module")
def seeing(source, tmp_path_factory):
    path = converters.convert(source, tmp_path_factory.mktemp("bundle") / "seeing.litertlm", quantize="none")
    with edge.Engine(path) as engine:
        yield engine


@pytest.mark.parametrize(
    "size", [(1, 1), (32, 32), (96, 33), (96, 64), (97, 65), (31, 100), (640, 480), (2000, 7), (5, 999)], ids=str
)
def test_a_picture_of_any_shape_is_tiled_as_by_its_processor(source, seeing, size):
    assert_answers_as_transformers(seeing.conversation(), source, [picture(*size), "Who is there?"])


@pytest.mark.parametrize(("budget", "edge_length"), [(16, 32), (79, 32), (80, 64), (159, 64), (160, 96), (999, 96)])
def test_a_budget_takes_the_most_tiles_that_fit(source, seeing, budget, edge_length):
    content = [picture(300, 280, token_budget=budget), "Who is there?"]
    assert_answers_as_transformers(seeing.conversation(), source, content, size={"longest_edge": edge_length})


def test_a_budget_below_one_view_is_refused(seeing):
    with pytest.raises(edge.UsageError, match="at least 16 tokens"):
        seeing.conversation().send([picture(token_budget=15)])


@pytest.mark.parametrize(
    "settings",
    [
        {"kind": "smolvlm"},
        {"do_image_splitting": False},
        {"side": 36, "patch": 6, "merge": 3},
        {"side": 52, "patch": 2, "merge": 2, "size": {"longest_edge": 70}},
        {"image_mean": [0.2, 0.5, 0.7], "image_std": [0.3, 0.2, 0.4], "resample": 2},
        {"do_normalize": False},
    ],
    ids=str,
)
def test_other_settings_match_transformers(tmp_path, load, settings):
    source = save_idefics3(tmp_path / "source", **settings)
    content = ["Is it", picture(100, 60), "or", picture(20, 50, seed=1)]
    assert_answers_as_transformers(load(source, context=2048).conversation(), source, content)


def test_a_checkpoint_without_its_processor_says_how_to_add_it(tmp_path, load):
    source = save_idefics3(tmp_path / "source")
    (source / "processor_config.json").unlink()
    with pytest.raises(edge.CheckpointError, match="AutoProcessor"):
        load(source)
