"""What a bundle needs beyond the model's own files, for LiteRT-LM to give the answers that edge-lm gives."""

import bisect
from dataclasses import dataclass, replace

from converters import specs
from converters.chat import Chat
from converters.respelling import with_plain_spaces
from converters.sources.tokenizer import SourceTokenizer, load_tokenizer
from converters.templates import PortableTemplate, make_portable
from converters.turn_ends import with_thoughts, with_turn_ends
from edge.bundle import model_types
from edge.bundle.litert_lm import task_problem
from edge.bundle.tiling import Size, most_tiles, plan_tiles, tiles_text
from edge.errors import CheckpointError, TemplateError
from edge.templates.controls import find_control_tokens

_SHORT_SIDE = 1 << 16  # of the pictures that are tried, to find where the grid changes
_MOST_OBLONG = 64


@dataclass(frozen=True)
class Portability:
    """`spec` is the model with what its graphs must make up for. With a `problem`, LiteRT-LM cannot run the bundle."""

    spec: specs.Model
    template: PortableTemplate | None = None
    problem: str | None = None


def prepare(
    spec: specs.Model, chat: Chat, context: int, *, dynamic: bool, separate_embedder: bool, edge_only: bool
) -> Portability:
    """Raises CheckpointError for a chat model that LiteRT-LM would run wrongly, unless `edge_only` allows that."""
    if spec.speech or spec.synthesis:
        return Portability(spec, problem=task_problem(("transcription",) if spec.speech else ("speech",)))
    if dynamic and (switch := spec.decoder.rotary_switch(context)):
        problem = f"with --dynamic, the rotary frequencies would change in mid-chat, after {switch:,} tokens"
        return _refused(spec, problem, "leave out --dynamic", edge_only)
    portable_spec = with_thoughts(with_turn_ends(_with_tiles(spec, chat.tokenizer), chat), chat)
    if (separate_embedder or spec.needs_embedder) and _loses_token_before_thought(portable_spec, chat):
        problem = "it would read a wrong token after a thought, as the template opens a turn with no special token"
        return _refused(spec, problem, "change the template", edge_only)
    try:
        return Portability(portable_spec, _template(portable_spec, chat))
    except TemplateError as error:
        return _refused(spec, str(error), "change the template", edge_only)


def _loses_token_before_thought(spec: specs.Model, chat: Chat) -> bool:
    """To drop a thought, LiteRT-LM feeds an embedding of zeros, and the graph must tell which token that stands for."""
    thinks = chat.markup is not None and chat.markup.thinks
    return thinks and (spec.turn_ends is None or spec.turn_ends.before_thought is None)


def _refused(spec: specs.Model, problem: str, cure: str, edge_only: bool) -> Portability:
    if not edge_only:
        other_cure = "pass --edge-only for a bundle that only edge-lm runs"
        raise CheckpointError(f"LiteRT-LM could not run this bundle rightly: {problem}. So {cure}, or {other_cure}")
    return Portability(spec, problem=problem)


def _template(spec: specs.Model, chat: Chat) -> PortableTemplate | None:
    if chat.markup is None:
        return None
    tokenizer = chat.tokenizer
    vision = spec.vision.settings if spec.vision else None
    media = [encoder.settings.markers for encoder in (spec.vision, spec.audio) if encoder]
    kind = chat.kind(spec)
    reserved = {text for markers in media for text in (markers.placeholder, markers.token)}
    reserved |= set(model_types.fixed_placeholders(kind))
    placeholders = {markers.placeholder: markers.placeholder for markers in media}
    if vision:
        placeholders[vision.markers.placeholder] = model_types.image_placeholder(kind, vision)
    if spec.audio:
        hearing = spec.audio.settings
        placeholders[hearing.markers.placeholder] = model_types.audio_placeholder(kind, hearing)
    ends = {text for text, token in tokenizer.added_ids.items() if token in chat.stop_tokens}
    controls = find_control_tokens(chat.markup, tokenizer.added_ids, tokenizer.special_texts, reserved, ends)
    template = make_portable(chat.markup, tokenizer, controls, placeholders, chat.system)
    respelled = replace(template.tokenizer, definition=with_plain_spaces(template.tokenizer.definition))
    return replace(template, tokenizer=respelled)


def _with_tiles(spec: specs.Model, tokenizer: SourceTokenizer) -> specs.Model:
    """Lay out each grid of tiles that a picture can get. Only LiteRT-LM's Gemma 4 route tells a picture's shape."""
    vision = spec.vision
    if not (isinstance(vision, specs.GridVision) and vision.settings.tiling):
        return spec
    tiling = vision.settings.tiling
    markers = vision.settings.markers
    if not most_tiles(tiling, vision.side):
        return spec

    def grid_of(long_side: int) -> Size:
        return plan_tiles((long_side, _SHORT_SIDE), tiling, vision.side, tiling.most_views).grid

    long_sides = range(_SHORT_SIDE, _SHORT_SIDE * _MOST_OBLONG)
    changes = [_SHORT_SIDE]
    while grid_of(changes[-1]) != grid_of(long_sides[-1]):
        grid = grid_of(changes[-1])
        start = changes[-1] - _SHORT_SIDE
        changes.append(long_sides[bisect.bisect_left(long_sides, True, start, key=lambda side: grid_of(side) != grid)])
    landscape = [grid_of(long_side) for long_side in changes]
    portrait = [(rows, columns) for columns, rows in reversed(landscape[1:])]

    native = load_tokenizer(tokenizer.definition)
    view_token = tokenizer.added_ids.get(markers.token)
    layouts = []
    for grid in (*portrait, *landscape):
        text = tiles_text(tiling, grid, markers.token) + markers.prefix + markers.token + markers.suffix
        _, *inner, end_token = native.encode(text, add_special_tokens=False).ids
        layouts.append(specs.TileLayout(grid, [None if token == view_token else token for token in inner]))
    thresholds = [long_side / _SHORT_SIDE for long_side in changes[1:]]
    return replace(spec, vision=replace(vision, tiles=specs.Tiles(thresholds, layouts, end_token)), kind="gemma4")
