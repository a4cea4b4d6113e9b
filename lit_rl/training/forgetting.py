"""Lets go of the encodings of a batch's pictures when that batch is over."""

from typing import Any

from lightning import Callback, LightningModule

from lit_rl.models.network import Network
from lit_rl.models.sight import Sight
from lit_rl.models.towers import tower_weights


class Forgetting(Callback):
    """It begins with no encodings, since weights may have been loaded or unfrozen since they were made."""

    def __init__(self, module: LightningModule, network: Network) -> None:
        network.trains_vision = any(weight.requires_grad for weight in tower_weights(network.core).values())
        self.module = module
        self.teardown()

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        for sight in _sights(self.module):
            sight.next_batch(getattr(self.module, "max_lag", 0))  # Those rollouts are sampled, and not yet trained on.

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = on_train_batch_start

    def teardown(self, *_: Any, **__: Any) -> None:
        for sight in _sights(self.module):
            sight.clear()

    on_exception = teardown


def _sights(module: LightningModule) -> set[Sight]:
    return {part.sight for part in module.children() if isinstance(part, Network) and part.sight}
