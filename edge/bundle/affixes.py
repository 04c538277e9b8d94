"""A chat template for a bundle that has only a prefix and a suffix for each role."""

import json
from typing import Any

_ROLES = {"user": "user", "assistant": "model", "system": "system"}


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
