"""Templates with `{field}`s. Values are put in once, so braces in users' text stay text."""

from collections.abc import Sequence
from string import Formatter

from lit_rl.errors import UsageError, require


def check_template(name: str, template: str, fields: Sequence[str]) -> None:
    """Refuse unknown fields, and a template without the first of `fields`."""
    allowed = ", ".join(f"{{{field}}}" for field in fields)
    try:
        used = [field for _, field, _, _ in Formatter().parse(template) if field is not None]
    except ValueError as error:
        raise UsageError(f"{name} cannot be read: {error}. Write a literal brace twice.") from error
    for field in used:
        require(
            field in fields,
            f"{name} has the unknown field {{{field}}}. Use {allowed}, and write a literal brace twice.",
        )
    require(fields[0] in used, f"{name} must contain {{{fields[0]}}}.")
