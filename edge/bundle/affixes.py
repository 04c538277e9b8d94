"""The prefix and the suffix of each role, which are all that LiteRT-LM's sessions know of a chat's form."""

import json
from typing import Any, NamedTuple

_ROLES = {"user": "user", "assistant": "model", "system": "system"}


class Affixes(NamedTuple):
    """The texts around a user's message, up to where the reply begins, and the text that ends the reply."""

    before: str
    after: str
    after_reply: str


def describe(proto: Any, affixes: Affixes) -> None:
    """Fill a `PromptTemplates` proto."""
    proto.user.prefix = affixes.before
    proto.model.prefix = affixes.after
    proto.model.suffix = affixes.after_reply


def build_template(affixes: Any) -> str:
    """Make a Jinja chat template from a `PromptTemplates` proto."""
    pairs = {role: (getattr(affixes, key).prefix, getattr(affixes, key).suffix) for role, key in _ROLES.items()}
    return (
        f"{{% set affixes = {json.dumps(pairs, ensure_ascii=False)} %}}"
        "{% for message in messages %}"
        "{% if message.role not in affixes %}{{ raise_exception('it has no role ' + message.role) }}{% endif %}"
        "{{ affixes[message.role][0] + message.content + affixes[message.role][1] }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ affixes.assistant[0] }}{% endif %}"
    )
