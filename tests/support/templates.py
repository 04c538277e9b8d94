"""A chat template that uses the methods of Python strings."""

T6_TEMPLATE = """
{%- for message in messages %}
    {% if message.get('name') %}{{ message.name }}{% endif %}
    {% if message.content.startswith('!') %}{% continue %}{% endif %}
<|turn|>{{ {'é<': message.get('role', 'none'), 'a': [1]} | tojson(indent=1, sort_keys=true) }}
    {% if message.role == 'assistant' %}{% generation %}{{ message.content }}{% endgeneration %}
    {%- else %}{{ message.content.strip() }}{% endif %}{{ eos_token }}
{%- endfor %}
{% if tools is none and add_generation_prompt %}<|turn|>{% endif %}
"""
