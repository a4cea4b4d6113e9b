"""An export's tokenizer, whose template frames a chat as training did without any help from lit_rl.

A header before the template sets the system prompt and the variables, unless the caller gives others. lit_rl takes
the header off again when it loads the tokenizer, so that headers never pile up.
"""

import copy
import json
import re
from collections.abc import Callable
from typing import Any

from lit_rl.text.framing import Framing
from lit_rl.text.own_templates import CHATML_TOOLS, CHATML_TOOLS_RESPONSE

_START, _END = "{#- lit_rl defaults: ", "{#- end of lit_rl defaults #}\n"
_HEADER = re.compile(rf"{re.escape(_START)}([^\n]*) #\}}\n(?:[^\n]*\n)*?{re.escape(_END)}")


def with_defaults(tokenizer: Any, framing: Framing) -> Any:
    """A copy of the tokenizer to export."""
    served = copy.deepcopy(tokenizer)
    if tokenizer.chat_template == CHATML_TOOLS:
        served.response_template = CHATML_TOOLS_RESPONSE
    if tokenizer.chat_template and (framing.system_prompt is not None or framing.chat_template_kwargs):
        header = _header(tokenizer, framing)
        served.chat_template = _each(tokenizer.chat_template, lambda text: header + text)
    return served


def without_defaults(tokenizer: Any) -> tuple[Any, dict[str, Any]]:
    """The tokenizer as it was before any export, and the settings of a `Framing` that its header held."""
    defaults: dict[str, Any] = {}

    def bare(text: str) -> str:
        text, held = without_header(text)
        defaults.update(held)
        return text

    template = _each(tokenizer.chat_template, bare) if tokenizer.chat_template else None
    parses = getattr(tokenizer, "response_template", None) == CHATML_TOOLS_RESPONSE
    if defaults or parses:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.chat_template = template
    if parses:  # Replies are read in the same way at every stage.
        tokenizer.response_template = None
    return tokenizer, defaults


def without_header(template: str) -> tuple[str, dict[str, Any]]:
    header = _HEADER.match(template)
    return (template[header.end() :], json.loads(header[1])) if header else (template, {})


def _each(template: Any, change: Callable[[str], str]) -> Any:
    """A tokenizer has one template, or several by name."""
    return {name: change(text) for name, text in template.items()} if isinstance(template, dict) else change(template)


def _header(tokenizer: Any, framing: Framing) -> str:
    variables = json.loads(json.dumps(dict(framing.chat_template_kwargs)))
    defaults: dict[str, Any] = {"chat_template_kwargs": variables}
    rules = [
        (f"{name} is not defined or {name} is none", name, _jinja(value))
        for name, value in variables.items()
        if name.isidentifier()
    ]
    if framing.system_prompt is not None:
        defaults |= {"system_prompt": framing.system_prompt, "as_chat": True}
        opening = framing.template(tokenizer).in_own_form([{"role": "system", "content": framing.system_prompt}])
        rules.append(("messages[0]['role'] != 'system'", "messages", f"{_jinja(opening)} + messages | list"))
    lines = [f"{{%- if {test} %}}{{%- set {name} = {value} %}}{{%- endif %}}\n" for test, name, value in rules]
    return _START + json.dumps(defaults).replace("#", "\\u0023") + " #}\n" + "".join(lines) + _END


def _jinja(value: Any) -> str:
    """A JSON value as a Jinja literal on one line. Text in it is never read as Jinja."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_jinja(key)}: {_jinja(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_jinja, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
