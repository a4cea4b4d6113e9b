"""The one record of how a model's input is framed. Training, scoring, `generate` and exports all read it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from string import Formatter
from typing import TYPE_CHECKING, Any, Self

from lit_rl.errors import UsageError, require
from lit_rl.text.example import Example
from lit_rl.text.template import Template

if TYPE_CHECKING:
    from lit_rl.text.processing import Processing

BARE = "{prompt}"
ROW_FRAMING = ("system", "tools", "chat_template_kwargs")  # the columns with which a row frames itself
# The template's text is saved with the tokenizer, and the tools belong to the functions that a module is given.
_SAVED = ("chat_template_kwargs", "system_prompt", "as_chat", "prompt_template", "add_special_tokens", "stop_ids")


@dataclass(frozen=True, kw_only=True)
class Framing:
    """All that stands between a prompt and its token ids, other than the tokenizer.

    A model starts with the framing of the export that it was loaded from. The module's arguments change that, and
    then the data module's do. A fit keeps the result, and checkpoints and exports save it.

    Args:
        chat_template: Jinja text that is used in place of the tokenizer's template.
        chat_template_kwargs: The template's variables. A row's own replace them.
        system_prompt: Opens every chat that has no system message.
        as_chat: Whether a plain prompt becomes a user's message.
        prompt_template: Frames a prompt that stays plain.
        add_special_tokens: Whether the tokenizer adds its BOS or EOS to a plain prompt.
        tools: The JSON schemas that every chat lists. A row's own replace them.
        stop_ids: Tokens that end a reply, besides the tokenizer's EOS and those in the model's generation config.
    """

    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    system_prompt: str | None = None
    as_chat: bool = False
    prompt_template: str = BARE
    add_special_tokens: bool = True
    tools: Sequence[Mapping[str, Any]] = ()
    stop_ids: Sequence[int] = ()

    def __post_init__(self) -> None:
        try:
            json.dumps(dict(self.chat_template_kwargs))
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"chat_template_kwargs must be a dict of JSON values, so that they can be saved: {error}."
            ) from error

    @property
    def makes_chats(self) -> bool:
        """Only a chat can list tools."""
        return self.as_chat or bool(self.tools)

    def apply(self, example: Example) -> Example:
        """The example as a chat with its system prompt, if rows are made into chats."""
        return example.as_chat(self.system_prompt) if self.makes_chats else example

    def template(
        self, tokenizer: Any, columns: Mapping[str, Any] | None = None, processing: "Processing | None" = None
    ) -> Template:
        """A row's `tools` replace these, and its `chat_template_kwargs` are added to these."""
        columns = columns or {}
        variables = {**self.chat_template_kwargs, **(columns.get("chat_template_kwargs") or {})}
        return Template(tokenizer, columns.get("tools") or self.tools, variables, processing)

    def with_variables(self, variables: Mapping[str, Any] | None) -> Self:
        return replace(self, chat_template_kwargs={**self.chat_template_kwargs, **(variables or {})})

    def overridden(
        self,
        as_chat: bool | None,
        system_prompt: str | None,
        prompt_template: str | None,
        add_special_tokens: bool | None,
    ) -> Self:
        """With a data module's settings, where None leaves a setting as it is."""
        changes: dict[str, Any] = {"prompt_template": prompt_template, "add_special_tokens": add_special_tokens}
        changes = {name: value for name, value in changes.items() if value is not None}
        if system_prompt is not None:
            changes |= {"as_chat": True, "system_prompt": system_prompt}
        elif as_chat:
            changes |= {"as_chat": True}
        elif as_chat is False or prompt_template is not None:
            changes |= {"as_chat": False, "system_prompt": None}
        return replace(self, **changes)

    def saved(self) -> dict[str, Any]:
        """Its part of a module's saved state."""
        return {name: getattr(self, name) for name in _SAVED} | {"as_chat": self.makes_chats}

    def restored(self, state: Mapping[str, Any]) -> Self:
        """With whatever `state` holds of a framing. A model that was trained with tools saw only chats."""
        saved: dict[str, Any] = {name: state[name] for name in _SAVED if name in state}
        if state.get("tools"):
            saved["as_chat"] = True
        return replace(self, **saved)


def check_template(name: str, template: str, fields: Sequence[str]) -> None:
    """Refuse a prompt's template that has an unknown `{field}`, or that lacks the first of `fields`."""
    allowed = ", ".join(f"{{{field}}}" for field in fields)
    try:
        used = [field for _, field, _, _ in Formatter().parse(template) if field is not None]
    except ValueError as error:
        raise UsageError(f"{name} cannot be read: {error}. Write a literal brace twice.") from error
    for each in used:
        require(
            each in fields,
            f"{name} has the unknown field {{{each}}}. Use {allowed}, and write a literal brace twice.",
        )
    require(fields[0] in used, f"{name} must contain {{{fields[0]}}}.")
