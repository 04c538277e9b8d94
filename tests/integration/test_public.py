"""Programs rely on all that fixtures/public.txt lists: a line may be added or gain an argument, and none may go."""

import dataclasses
import inspect

import click

import converters
import edge
from edge.cli.main import _edge
from edge.decoding.options import Options
from edge.server.app import _ROUTES
from tests.support.paths import FIXTURES

MADE_BY_USERS = (edge.Engine, edge.Image, edge.Audio)


def called(name, function):
    signature = inspect.signature(function)
    plain = [one.replace(annotation=one.empty) for one in signature.parameters.values() if one.name != "self"]
    return f"{name}{inspect.Signature(plain)}"


def class_lines(name, kind):
    if issubclass(kind, Exception):
        yield f"{name}: {', '.join(base.__name__ for base in kind.__bases__)}"
    elif kind in MADE_BY_USERS:
        yield called(name, kind.__init__)
    ours = [base for base in kind.__mro__ if base.__module__.startswith("edge")]
    for member in sorted({name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}):
        if not member.startswith("_"):
            value = getattr(kind, member, None)
            yield called(f"{name}.{member}", value) if callable(value) else f"{name}.{member}"


def command_lines(path, command):
    arguments = [one.human_readable_name for one in command.params if isinstance(one, click.Argument)]
    yield " ".join([path, *arguments])
    flags = (flag for one in command.params if isinstance(one, click.Option) for flag in one.opts + one.secondary_opts)
    yield from (f"{path} {flag}" for flag in sorted(flags))
    for name in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from command_lines(f"{path} {name}", command.get_command(None, name))


def surface():
    yield from (called(f"converters.{name}", getattr(converters, name)) for name in converters.__all__)
    for name in edge.__all__:
        yield from class_lines(f"edge.{name}", getattr(edge, name))
    yield from (f"option {one.name}={getattr(Options(), one.name)!r}" for one in dataclasses.fields(Options))
    yield from command_lines("edge", _edge)
    routes = (route for module in _ROUTES for route in module.router.routes)
    yield from sorted(f"{method} {route.path_format}" for route in routes for method in route.methods)


def test_the_public_surface_is_the_one_on_record():
    assert list(surface()) == (FIXTURES / "public.txt").read_text().splitlines()
