"""The graph that cuts tiles for LiteRT-LM gives the rows that edge-lm's own preparation gives."""

import numpy as np
import pytest

import converters
import edge
from edge.backends import Backend, Graph
from edge.bundle import names
from edge.bundle.container import Bundle
from edge.executor import Slot
from edge.media import views
from tests.support.foreign import as_litert_lm_sees
from tests.support.litert_lm import in_litert_lm
from tests.support.multimodal import picture, save_idefics3

SIZES = [(96, 96), (400, 300), (300, 400), (160, 90), (150, 100), (100, 200), (90, 195), (60, 180), (900, 100), (1, 50)]
PATCH = 2


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_idefics3(tmp_path_factory.mktemp("idefics3"), size={"longest_edge": 128})


@pytest.mark.parametrize("image_tokens", [None, 16, 48, 80, 13 * 16])
def test_a_picture_of_any_shape_takes_as_many_tokens_in_both_runtimes(source, load, image_tokens):
    engine = load(source, image_tokens=image_tokens)
    (row,) = engine.tokenize("<image>")
    with in_litert_lm(engine.path) as phone:
        for size in SIZES:
            content = [picture(*size), "Who?"]
            expected = engine.conversation().send(content, max_tokens=0).prompt_ids
            assert phone.conversation().send(content, max_tokens=1).stats.prefill_tokens == len(expected), size
            assert expected.count(row) <= (image_tokens or 17 * 16)


def rows_from_graph(graph, image):
    """Scale the picture and cut it into patches, as LiteRT-LM does."""
    name, signature = graph.first_signature()
    count = signature.inputs[names.IMAGES].shape[1]
    scale = (count / (image.size[0] * image.size[1])) ** 0.5
    size = tuple(int(side * scale) * PATCH for side in image.size)
    values = views.pixel_values(views.resize(image.pixels, size, "bicubic"))
    patches, positions = views.patchify(values, (PATCH, PATCH))
    padding = ((0, count - len(patches)), (0, 0))
    inputs = {
        names.IMAGES: np.pad(patches, padding),
        names.PATCH_POSITIONS: np.pad(positions, padding, constant_values=-1),
    }
    outputs = graph.run(name, {key: value[None] for key, value in inputs.items()})
    return outputs[names.FEATURES][0, outputs[names.MASK][0]]


def rows_from_edge_lm(engine, image):
    """Without the first and the last token, which LiteRT-LM adds."""
    model = engine._open()
    tokens = model.prompts.medium(image)[1:-1]
    rows = np.empty((len(tokens), 64), np.float32)
    model.decoder.embedders[names.EMBEDDINGS].fill(rows, [0 if isinstance(each, Slot) else each for each in tokens])
    for index, token in enumerate(tokens):
        if isinstance(token, Slot):
            rows[index] = token.span.rows()[token.row]
    return rows


def test_each_row_is_near_the_one_that_edge_lm_computes(source, tmp_path):
    path = converters.convert(source, tmp_path / "b", quantize="none")
    graph = Graph(Bundle(as_litert_lm_sees(path, tmp_path / "seen")), names.VISION_ENCODER, Backend("cpu", 1, None))
    with edge.Engine(path, threads=1) as engine:
        for size in [(128, 128), *SIZES[1:-1]]:
            expected = rows_from_edge_lm(engine, picture(*size))
            other = rows_from_edge_lm(engine, picture(*size, seed=1))
            errors = np.abs(rows_from_graph(graph, picture(*size)) - expected).mean(axis=1)
            # Only the resampling differs, so even the worst row is far nearer than those of another picture.
            assert errors.max() < np.abs(other - expected).mean() / 10, size
    graph.close()
