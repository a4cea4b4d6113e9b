import json
from collections.abc import Mapping
from typing import Any, Literal

from lit_rl.datamodules.reading.layouts import text
from lit_rl.datamodules.text import TextDataModule
from lit_rl.errors import require, require_choice
from lit_rl.text.framing import check_template
from lit_rl.types import Example

LABELS = ("Answerable", "Partially answerable", "Unanswerable")
TEMPLATE = "Do the APIs answer the query? Reply {options}.\nQuery: {query}\nAPIs:\n{apis}\nAnswer:"


class APIPromptsDataModule(TextDataModule):
    """Whether some APIs answer a query (`query`, `apis`, `pseudo_label`), from arXiv:2411.05547.

    Validation predicts the label whose reply is likeliest. An overlong row is dropped, never cut.

    Args:
        train: A file, a hub name, a `datasets.Dataset` or a list.
        validation: One source replaces the held-out rows. A dict of named sources is evaluated beside them.
        target: "raw" is the label in square brackets, then the stop token. "single_token" is A, P or U.
        template: The prompt, with the fields `{query}`, `{apis}` and `{options}`.
        validation_fraction: The share of `train` to hold out. Rows with the same query stay together.
        max_length: The most tokens in a row.
        truncation_side: Where to cut an overlong row, instead of dropping it.
    """

    task_columns = ("query", "apis")
    optional_columns = ("pseudo_label",)
    labels: dict[str, str]

    def __init__(
        self,
        train: Any = None,
        validation: Any = None,
        *,
        target: Literal["raw", "single_token"] = "single_token",
        template: str = TEMPLATE,
        validation_fraction: float = 0.1,
        max_length: int | None = 4095,
        truncation_side: Literal["left", "right"] | None = None,
        **kwargs: Any,
    ) -> None:
        require_choice("target", target, ("raw", "single_token"))
        check_template("template", template, ("query", "apis", "options"))
        kwargs |= {"validation_fraction": validation_fraction, "max_length": max_length}
        super().__init__(train, validation, truncation_side=truncation_side, **kwargs)
        self.template, self.appends_stop = template, target == "raw"
        self.labels = {label: f" [{label}]" if target == "raw" else f" {label[0]}" for label in LABELS}
        self.options = ", ".join(f"[{label}]" if target == "raw" else f"{label[0]} for {label}" for label in LABELS)

    def example(self, row: Any) -> Example:
        query, given = text(row["query"], "query"), row.get("pseudo_label")
        prompt = self.template.format(query=query, apis=_listed(row["apis"]), options=self.options)
        if self.view is None:
            return Example([prompt], columns=dict(row))
        label = {name.lower(): name for name in LABELS}.get(str(given).strip().lower(), "")
        problem = "There is no `pseudo_label`" if given in (None, "") else f"The label {given!r} is unknown"
        require(label, f"{problem}. Give each row one of {', '.join(LABELS)}.")
        return Example([prompt, self.labels[label]], columns=dict(row) | {"label": label})

    def split_key(self, example: Example) -> str:
        return example.columns["query"]


def _listed(apis: Any) -> str:
    """One description per line."""
    if isinstance(apis, Mapping):
        return "\n".join(f"{name}: {_described(api)}" for name, api in apis.items() if api is not None)
    return "\n".join(map(_described, apis)) if isinstance(apis, list | tuple) else text(apis, "apis")


def _described(api: Any) -> str:
    return api if isinstance(api, str) else json.dumps(api, ensure_ascii=False)
