"""What checkpoints and exports need of a module. The algorithms lie above this folder, and so cannot be named."""

from collections.abc import Iterator
from typing import Any, ClassVar, Protocol

from lightning import Trainer
from torch import nn

from lit_rl.models.network import Network
from lit_rl.models.policy import Policy


class Module(Protocol):
    network_argument: ClassVar[str]
    reference: Policy | None
    tokenizer: Any
    tokenizer_source: str | None
    arguments: dict[str, Any]
    strict_loading: bool
    trainer: Trainer

    @property
    def network(self) -> Network: ...
    @property
    def hparams(self) -> Any: ...
    def saved_state(self) -> dict[str, Any]: ...
    def restore_state(self, state: dict[str, Any]) -> None: ...
    def state_dict(self, *, keep_vars: bool = False) -> dict[str, Any]: ...
    def load_state_dict(self, state_dict: dict[str, Any]) -> Any: ...
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None: ...
    def named_parameters(self, *, remove_duplicate: bool = True) -> Iterator[tuple[str, nn.Parameter]]: ...


def trusts_code(module: Module) -> bool:
    return module.hparams.get("trust_remote_code", False)
