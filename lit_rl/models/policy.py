"""A language model as two steps: sequences to hidden states, and a head from those to logits."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from lit_rl.errors import require
from lit_rl.models.deferred import Deferred, defer_to
from lit_rl.models.head import Head, LinearHead, Loss, OpaqueHead, TokenStats, token_stats
from lit_rl.models.kernels import fp32_outputs
from lit_rl.models.language_model import LanguageModel
from lit_rl.models.precision import set_precision
from lit_rl.models.probe import Shortcuts, probe, trial_rows
from lit_rl.models.sharing import sharing_copy
from lit_rl.models.splitting import one_sequence_per_row
from lit_rl.models.towers import placeholders
from lit_rl.models.trials import fault
from lit_rl.trunk import Trunk, Visit
from lit_rl.types import Completions, Rows, Sequences


class Policy(LanguageModel):
    """A language model that takes the fastest way that gives its own numbers."""

    is_start = False  # a reference that is the policy before training, so the policy's source gives it again
    is_exported_start = False  # a reference that is the start of the run that wrote a loaded export

    @cached_property
    def shortcuts(self) -> Shortcuts:
        """Which fast paths give this model's own numbers. Found by trying them, on first use."""
        shortcuts, lost = probe(self)
        for path, cause in lost.items():
            self.report_lost(path, cause)
        return shortcuts

    @cached_property
    def _tried(self) -> set[str]:
        return set()

    def passes(self, path: str, fast: Callable[[Sequences], Tensor]) -> bool:
        """Whether `fast` gives the states of a plain pass. Each `path` is tried once, and a failure is reported."""
        if path not in self._tried:
            rows = trial_rows(self)
            if cause := fault(self, lambda: fast(rows), lambda: self.separate_rows(rows)):
                self.report_lost(path, cause)
            self._tried.add(path)
        return path not in self.lost

    def passes_with_pictures(self, path: str, fast: Callable[[Sequences], Tensor]) -> bool:
        """The same for rows with pictures. The policy and its copies try each `path` once between them."""
        from lit_rl.models.vision_probe import passes_with_pictures

        return passes_with_pictures(self, path, fast, self.separate_rows)

    @property
    def keeps_features(self) -> bool:
        return self.is_start or self.is_exported_start or not self.trains_vision

    @cached_property
    def banned(self) -> list[int]:
        """Tokens that are never sampled, because they only stand in for the features of a picture or a video."""
        size = self.text_config.vocab_size if self.sight else 0
        return [token for token in placeholders(self.core.config) if token < size]

    @property
    def head(self) -> Head:
        layer = self.core.get_output_embeddings()
        if self.shortcuts.linear_head:
            return LinearHead(layer.weight, layer.bias)
        logits = partial(self.own_logits, alone=self.shortcuts.head_alone)
        return OpaqueHead(fp32_outputs(layer)(logits), list(layer.parameters()), self.shortcuts.logits)

    @property
    def packs(self) -> bool:
        refused = self.sight is not None and not self.sight.verdicts.get("packing", True)
        return self.shortcuts.packed_rows and self.rope_switch is None and not refused

    @property
    def width(self) -> int:
        return self.core.get_output_embeddings().weight.shape[1]

    def check_sharded(self) -> None:
        require(
            self.shortcuts.linear_head or self.shortcuts.head_alone,
            f"The output head of {type(self.core).__name__} cannot run without its layers. Use strategy='ddp'.",
        )
        self.try_pictures()
        if self.shortcuts.packed_rows:
            self._holds_trunks()

    def try_pictures(self) -> bool:
        """Make the trials with pictures now, on a model that sees. A lone rank or a second thread could not."""
        if not (self.sight and self.processing):
            return False
        from lit_rl.models.vision_probe import tried_early

        tried = tried_early(self)
        if tried and self.shortcuts.packed_rows:
            self._packs_pictures()
        return tried

    def frozen_copy(self, deferred: bool = False) -> "Policy":
        """This policy as it is now. Whatever does not train is shared, so a LoRA policy's copy is small.

        If `deferred`, each of the two copies the present weights only when it uses them.
        """
        for p in self.parameters() if deferred else ():
            if p.requires_grad and p.is_cpu and not isinstance(p, Deferred):
                defer_to(p, p.data)
        frozen = [p for p in self.parameters() if not p.requires_grad]
        clone = sharing_copy(self, own=self.parameters(), same=[self.lost, self.sight, *frozen]).requires_grad_(False)
        set_precision(clone.core, self.frozen_dtype)
        return clone

    def token_stats(
        self,
        rows: Sequences,
        hidden: Tensor,
        temperature: float = 1.0,
        reference: tuple[Head, Tensor] | None = None,
        entropy: bool = False,
        loss: Loss | None = None,
    ) -> TokenStats:
        """Log-probs, entropy and KL, each `[N, T]`, from the `hidden` states `[M, d]` of `rows`.

        If the caller's `loss` of these is a sum of one term per token, giving it here shortens the backward pass.
        Rows that were sampled are scored as they were drawn, without the `banned` tokens.
        """
        head, places = self.head, rows.mask.nonzero(as_tuple=True)

        def spread(stats: TokenStats) -> TokenStats:
            return TokenStats(*(x.new_zeros(rows.mask.shape).index_put(places, x) for x in stats))

        tile_loss = None if loss is None else lambda stats: loss(spread(stats))
        actions = rows.completion_ids[places]
        banned = actions.new_tensor(self.banned) if self.banned and isinstance(rows, Completions) else None
        with self.autocast():
            return spread(token_stats(head, hidden, actions, temperature, reference, entropy, tile_loss, banned))

    def forward(self, rows: Sequences) -> Tensor:
        """`[M, d]`: the input of the output head, at the position before each action."""
        if rows.sequence is not None and rows.sequence.any() and rows.mask.any():
            apart, places = one_sequence_per_row(rows)
            return self.forward(replace(apart, visit=rows.visit))[places]
        if self.has_encoder:
            return self.encoded_rows(rows)
        if not self._packs(rows):
            return self.separate_rows(rows)
        return self.packed_rows(rows if rows.visit is None or self._holds_trunks() else replace(rows, visit=None))

    def holds_trunks(self, rows: Rows) -> bool:
        return isinstance(rows, Sequences) and self.packs and self._packs(rows) and self._holds_trunks()

    def _packs(self, rows: Sequences) -> bool:
        # Past the switch, a prompt may be read in one way for each of its replies.
        short = self.rope_switch is None or rows.prompt_ids.shape[1] + rows.mask.shape[1] - 1 <= self.rope_switch
        packs = short and self.shortcuts.packed_rows
        return packs and (not self.has_pictures(rows.prompt_ids, rows.completion_ids) or self._packs_pictures())

    def _packs_pictures(self) -> bool:
        return self.passes_with_pictures("packing", self.as_loaded(self.packed_rows))

    def _holds_trunks(self) -> bool:
        def row_by_row(rows: Sequences) -> Tensor:
            trunk = Trunk(rows.prompt_ids[0, :-1].cpu())
            visits = Visit(trunk, is_last=False), Visit(trunk, is_last=True), None
            pieces = zip(rows.split(1), visits, strict=True)
            return torch.cat([self.packed_rows(replace(row, visit=visit)) for row, visit in pieces])

        return self.passes("holding a long prompt between passes", self.as_loaded(row_by_row))
