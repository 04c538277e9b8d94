"""Bundles, with weights inside their graphs or beside them, and with their checksums or without."""

import edge
from edge.bundle.container import Bundle, Kind
from edge.bundle.tflite import schema
from tests.fuzz.damage import damaged
from tests.support.external import both_forms
from tests.support.foreign import fixture, without_checksums
from tests.support.paths import FIXTURES


def _tables(bundle, section):
    """A section's bytes, but for the weights that follow a graph's tables."""
    end = section.end
    if section.kind == Kind.WEIGHTS:
        end = section.begin + 1
    elif section.kind == Kind.GRAPH:
        model = schema.Model.GetRootAs(bundle.stored(section))
        offsets = [model.Buffers(index).Offset() for index in range(model.BuffersLength())]
        end = min([end, *(section.begin + offset for offset in offsets if offset > 1)])
    return range(section.begin, end)


def _use(path):
    with edge.Engine(path, threads=1) as engine:
        engine.session().generate([5, 6, 7], max_tokens=2)
        engine.conversation().send("Hi", max_tokens=2)


def prepare(folder):
    own, external = both_forms(FIXTURES / "gemma4-ple/checkpoint", folder, context=64)
    samples = []
    for path in (own, external, fixture("llama-static"), fixture("llama-magic")):
        _use(path)
        bundle, data = Bundle(path), without_checksums(path)
        header = range(int.from_bytes(data[24:32], "little"))
        samples.append((data, [header, *(_tables(bundle, section) for section in bundle.sections)]))
    sealed = external.read_bytes()
    sealed_regions = [range(section.begin, section.end) for section in Bundle(external).sections]

    def attempt(random):
        path = folder / "damaged.litertlm"
        path.unlink(missing_ok=True)  # the last seed's may still be mapped
        if random.random() < 0.2:
            return _check_sealed(path, damaged(sealed, random, sealed_regions), sealed, sealed_regions)
        data, regions = random.choice([*samples, samples[1], (sealed, samples[1][1][:1])])
        path.write_bytes(damaged(data, random, regions))
        if random.random() < 0.25:
            edge.inspect(path)
        return _use(path)

    return attempt


def _check_sealed(path, data, original, regions):
    """The checksums must find any change to a section."""
    path.write_bytes(data)
    Bundle(path).verify()
    assert all(data[each.start : each.stop] == original[each.start : each.stop] for each in regions)
