"""Choosing a chat template in place of the tokenizer's own."""

import copy
import os
from pathlib import Path
from typing import Any

from lit_rl.errors import UsageError

# ChatML, with tool calls in the Hermes format. It spends few tokens, for small models.
CHATML_TOOLS = r"""
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- if system or tools %}
    {{- '<|im_start|>system\n' + system }}
    {%- if tools %}
        {{- '\nTools:' if system else 'Tools:' }}
        {%- for tool in tools %}
            {{- '\n' + (tool.function or tool) | tojson(separators=(',', ':')) }}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages[1 if messages[0].role == 'system' else 0:] %}
    {%- set reasoning = message.reasoning_content or message.thinking %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {{- '<think>' + reasoning + '</think>\n' if reasoning }}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {%- set function = call.function or call %}
        {{- '\n' if message.content or not loop.first }}
        {{- '<tool_call>\n' + {'name': function.name, 'arguments': function.arguments} | tojson + '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}
""".strip()
# How transformers' `parse_response` reads a reply in that format.
CHATML_TOOLS_RESPONSE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "<|im_end|>", "repeats": True, "join": ""},
    },
}
BUILT_IN = {"chatml_tools": CHATML_TOOLS}


def read_template(template: str | os.PathLike) -> str:
    """The Jinja text of a template that is given as that text, as a file, or by a built-in one's name."""
    template = BUILT_IN.get(str(template), str(template))
    if "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).expanduser().read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(
            f"chat_template must be Jinja text, a file of it, or {' or '.join(map(repr, BUILT_IN))}. "
            f"{template!r} is none of these ({error})."
        ) from error


def with_template(tokenizer: Any, template: str) -> Any:
    """A tokenizer with this template. The caller's own tokenizer stays as it is."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = template
    if template == CHATML_TOOLS:  # Any parser that it had is for another format.
        tokenizer.response_template = None
    return tokenizer
