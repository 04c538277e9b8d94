"""A portable template: the original as a macro, between code that prepares its inputs and code that trims its text."""

from dataclasses import dataclass
from importlib import resources

from jinja2 import nodes

from converters.templates import probes
from converters.templates.literals import literal
from converters.templates.messages import IN_MINIJINJA, prepare_messages
from converters.templates.spellings import FILTERS, METHODS
from converters.templates.statements import block, macro, output, tag
from edge.templates.chat_template import ChatTemplate
from edge.templates.markup import Markup


@dataclass(frozen=True)
class PortableTemplate:
    source: str
    """The template for `LlmMetadata.jinja_prompt_template`. jinja2 renders it too."""

    start_token: bool
    """Whether `LlmMetadata.start_token` must be the `bos_token`, which `source` then leaves out of its first turn."""


def make_portable(template: ChatTemplate) -> PortableTemplate:
    """Rewrite a template so that LiteRT-LM renders the same text as transformers.

    Raises `TemplateError`, naming the construct, if that cannot be done.
    """
    tree = template.syntax_tree()
    chat = macro("_lm_chat(messages, add_generation_prompt)", tree.body)
    start_token = probes.opens_with_bos(template)
    text = "_lm_text"
    if start_token:
        text = METHODS["removeprefix"](text, literal(template.tokens["bos_token"]))
    lines = [
        resources.files(__package__).joinpath("prelude.jinja").read_text(encoding="utf-8"),
        *_variables(template, tree),
        *chat,
        *prepare_messages(Markup(template, ())),
        tag("set _lm_text = _lm_chat(_lm.messages, add_generation_prompt)"),
        *_history(template),
        output(text),
    ]
    return PortableTemplate("\n".join(lines), start_token)


def _variables(template: ChatTemplate, tree: nodes.Template) -> list[str]:
    """The lines that set the variables which transformers defines, and hide those which only LiteRT-LM does."""
    values = {
        **dict.fromkeys(("bos_token", "eos_token", "now"), "_lm_undefined"),
        **{name: FILTERS["default"](name, "none") for name in ("tools", "documents")},
        "thinking": FILTERS["default"]("thinking", "enable_thinking"),  # LiteRT-LM sets only the latter
        **{name: literal(token) for name, token in template.tokens.items()},
    }
    used = {name.name for name in tree.find_all(nodes.Name)}
    return [tag(f"set {name} = {values[name]}") for name in sorted(used & values.keys())]


def _history(template: ChatTemplate) -> list[str]:
    """Makes a finished chat, in LiteRT-LM alone, end where the model stopped and begin the chat that continues it.

    LiteRT-LM takes that rendering for what the model has seen. It feeds only what the next rendering adds to it,
    and fails if that one does not extend it.
    """
    seam = probes.seam(template)
    lines = []
    if seam.next_turn is not None:
        content = literal(probes.NEXT_TEXT)
        if not template.reads_strings:
            content = f"[{{'type': 'text', 'text': {content}}}]"
        continued = [tag(f"set _lm_next = _lm_chat(_lm.messages + [{{'role': 'user', 'content': {content}}}], true)")]
        # The thinking switch can change how the assistant's turn opens.
        endings = {probes.seam(template, thinking).next_turn for thinking in (None, True, False)}
        for ending in sorted(filter(None, endings)):
            cut = tag(f"set _lm_text = _lm_next[:_lm_next|length - {len(ending)}]")
            continued += block(f"if {METHODS['endswith']('_lm_next', literal(ending))}", [cut])
        lines += block("if messages[-1].role in ['system', 'assistant']", continued)
    if seam.gap:
        trimmed = METHODS["removesuffix"]("_lm_text", literal(seam.gap))
        lines += block("if messages[-1].role == 'assistant'", [tag(f"set _lm_text = {trimmed}")])
    return block(f"if {IN_MINIJINJA} and messages and not add_generation_prompt", lines) if lines else []
