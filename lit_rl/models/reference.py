"""Another model than the policy to measure KL against, such as a teacher."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lit_rl.errors import UsageError, require
from lit_rl.models.head import Head, LinearHead, OpaqueHead
from lit_rl.models.load import Loaded, Source, load_model, load_tokenizer, processor_stored_with
from lit_rl.models.policy import Policy
from lit_rl.models.sharing import sharing_copy
from lit_rl.types import FIRST_PICTURE_ID, Sequences

MOST_PADDING = 1024  # rows that an embedding matrix may have beyond its tokenizer's


class Reference(Policy):
    """A frozen model that reads the policy's tokens. Either one's embeddings may be padded further.

    Args:
        source: A hub name, a folder or a transformers model. A model is left as it is.
        policy: Its context is narrowed to this model's, as every row must fit both.
    """

    def __init__(
        self, source: Source, policy: Policy, quantize: str | None = None, trust_remote_code: bool = False
    ) -> None:
        options: dict[str, Any] = {"dtype": policy.frozen_dtype, "trust_remote_code": trust_remote_code}
        options["vision"] = "frozen" if policy.sight else None
        loaded = load_model(source, quantize=quantize, frozen=True, **options)
        if isinstance(source, nn.Module):
            trained = [p for p in policy.parameters() if p.requires_grad]
            loaded = Loaded(sharing_copy(policy.model if source is policy.core else source, own=trained))
        loaded.model.requires_grad_(False)
        super().__init__(loaded, policy.frozen_dtype)
        self.quantize, self.size = quantize, len(policy.core.get_output_embeddings().weight)
        policy.context = min(filter(None, (policy.context, self.context)), default=None)
        self.banned, self.processing = policy.banned, policy.processing
        self._may_get_pictures = policy.sight is not None
        if self.sight and policy.processing and (name := processor_stored_with(source)):
            from lit_rl.text.processing import Processing

            token, settings = self.core.config.image_token_id, policy.processing.settings
            self.processing, self.reads_like = Processing(name, token, settings, trust_remote_code), policy.processing

    def check_sees(self) -> None:
        """Refuse a model that cannot read a picture as the policy does."""
        from lit_rl.models.vision_probe import takes_features

        takes_features(self)

    @property
    def head(self) -> Head:
        """As many logits as the policy has. Padding that this model lacks is as likely as its least likely token."""
        head, size = super().head, self.size
        if head.size == size:
            return head
        if isinstance(head, LinearHead) and head.size > size:
            return LinearHead(head.weight[:size], None if head.bias is None else head.bias[:size])

        def resized(hidden: Tensor) -> Tensor:
            logits = head(hidden)[:, :size]
            return torch.cat([logits, logits.amin(1, keepdim=True).expand(-1, size - logits.shape[1])], 1)

        return OpaqueHead(resized, head.parameters, size)

    def forward(self, rows: Sequences) -> Tensor:
        # The policy can sample one of its padding rows, for which this model may have no embedding.
        ids = rows.completion_ids
        ids = torch.where(ids >= FIRST_PICTURE_ID, ids, ids.clamp(max=self.vocabulary - 1))
        if self._may_get_pictures and (torch.cat([rows.prompt_ids, ids], 1) >= FIRST_PICTURE_ID).any():
            self.check_sees()
        return super().forward(replace(rows, completion_ids=ids))


def load_reference(
    source: Source | None, policy: Policy, tokenizer: Any, quantize: str | None = None, trust_remote_code: bool = False
) -> Reference | None:
    """The model that a user has given, once it is known to share the policy's vocabulary."""
    if source is None:
        return None
    try:
        reference = Reference(source, policy, quantize, trust_remote_code)
    except UsageError as error:
        raise UsageError(f"The teacher or reference cannot be used. {error}") from error
    if source is not policy.core and source is not policy.model:
        try:
            theirs = load_tokenizer(None, source, trust_remote_code)
        except UsageError:
            theirs = None
        if theirs is not None and theirs.eos_token_id is not None:
            reference.stop_ids = [*reference.stop_ids, theirs.eos_token_id]
        difference = _difference(theirs, reference, policy, tokenizer)
        require(
            difference is None,
            f"The teacher or reference has another vocabulary than the policy: {difference}. KL compares the two "
            "token by token, so choose a model with the same tokenizer. Or train with SFT on that model's text.",
        )
    return reference.beside(policy)


def _difference(other: Any, reference: Reference, policy: Policy, tokenizer: Any) -> str | None:
    """How the two vocabularies differ, if they do. Of a model without a tokenizer only the size is known."""
    ours, size = tokenizer.get_vocab(), reference.vocabulary
    if other is None:
        padded = size % 8 == 0 and 0 <= size - len(ours) <= MOST_PADDING
        fits = padded or size in (len(ours), policy.vocabulary)
        return None if fits else f"it has {size} embeddings, for the policy's {len(ours)} tokens"
    if ours == (theirs := other.get_vocab()):
        return None
    token, _ = min(ours.items() ^ theirs.items(), key=lambda item: (item[1], item[0]))
    return f"its id for {token!r} is {theirs.get(token, 'missing')}, and the policy's is {ours.get(token, 'missing')}"
