"""A scalar reward, learnt from pairs, labels or scores."""

from dataclasses import replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional import pearson_corrcoef
from torchmetrics.functional.classification import binary_accuracy, binary_auroc

from lit_rl.algorithms.base import Algorithm
from lit_rl.errors import require, require_choice
from lit_rl.models.load import Lora, Source, load_model, resolve_dtype
from lit_rl.models.scorer import Reading, Reads, Reply, Scorer, agree_on_padding
from lit_rl.objectives import bradley_terry_loss
from lit_rl.rollouts.prompts import with_their_images
from lit_rl.runs.manifest import inherited
from lit_rl.runs.processor import giver_of_tokenizer, tokenizer_and_processing
from lit_rl.training.evaluation import Evaluation, losses_of
from lit_rl.training.lightning_habits import back_to_its_device, running_fit
from lit_rl.training.needs import Findings, ScorerNeeds
from lit_rl.training.updates import Update
from lit_rl.types import Batch, Prompt, Sample, ScoredBatch, Texts


class RewardModel(Algorithm):
    """A one-output sequence classifier, on an encoder or a decoder. `Classifier` takes its export.

    Args:
        backbone: A hub name, a folder, an earlier export, or a transformers classifier with one output.
        tokenizer: A name, a folder or an object; by default the backbone's.
        processor: Makes tokens and pixels of images: a name, a folder or an object; by default the backbone's.
        processor_kwargs: Settings of the processor, such as `{"do_image_splitting": False}`.
        objective: Bradley–Terry on "pairs", binary cross-entropy on "labels", or regression on "scores".
            By default whichever the data holds, where scores that are all 0 or 1 are labels.
        reads: The prompt and reply as a text "pair", "joined" as one text, or the "completion" alone.
            By default "pair", or however the export that is given as `backbone` read them.
        lora: Arguments of peft's `LoraConfig`, or a peft config.
        quantize: "nf4" holds the frozen weights in 4 bits. It needs `lora`.
        dtype: The type of the frozen weights, and NF4's compute type; by default fp32.
        vision: Whether a vision part is "frozen", as it is by default, or "trained".
        activation_checkpointing: Recompute each layer in the backward pass, to save memory.
        trust_remote_code: Whether to run code that comes with the model.
    """

    view = "texts"
    default_lr = 2e-5
    network_argument = "backbone"
    loss_unit = "sequences"

    def __init__(
        self,
        backbone: Source,
        *,
        tokenizer: Any = None,
        processor: Any = None,
        processor_kwargs: dict[str, Any] | None = None,
        objective: Literal["pairs", "labels", "scores"] | None = None,
        reads: Reads | None = None,
        lora: Lora = None,
        quantize: str | None = None,
        dtype: Any = None,
        vision: Literal["frozen", "trained"] | None = None,
        activation_checkpointing: bool = False,
        trust_remote_code: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_choice("objective", objective, (None, "pairs", "labels", "scores"))
        self.objective: str | None = objective
        self._kept_objective: str | None = objective  # as given or as trained; until then it follows the data
        precision = resolve_dtype(dtype)
        loaded = load_model(
            backbone,
            classifier={"num_labels": 1, "problem_type": None},
            lora=lora,
            quantize=quantize,
            dtype=precision,
            vision=vision,
            trust_remote_code=trust_remote_code,
        )
        given = tokenizer, processor, processor_kwargs, trust_remote_code
        own, processing = tokenizer_and_processing(loaded.model, backbone, *given)
        own, framing, state = inherited(backbone, own)
        self.tokenizer = agree_on_padding(loaded.model, own)
        self.tokenizer_source = self.hparams[giver_of_tokenizer(tokenizer, processor) or "backbone"]
        reading = Reading("pair", framing=framing).restored({"reading": state.get("reading", {})})
        reading = replace(reading, reads=reads or reading.reads)
        self.backbone = Scorer(loaded, self.tokenizer, reading, precision, activation_checkpointing)
        self.backbone.processing = processing

    def needs(self) -> ScorerNeeds:
        return ScorerNeeds(reader=self.backbone.reader, earlier_fits=self.earlier_fits)

    def adopt(self, findings: Findings, stage: str) -> None:
        if (found := findings.kind) is None:
            return
        self.objective = self._kept_objective or found
        require(
            self.objective == found or (self.objective, found) == ("scores", "labels"),
            f"The objective is {self.objective!r}, but the data holds {found}. Pairs need `chosen` and "
            "`rejected`, labels a `reward` of 0 or 1, and scores any numeric `reward`.",
        )
        self.backbone.reading.sigmoid = self.objective == "labels"
        if stage == "fit":
            self._kept_objective = self.objective
            self.backbone.reading.framing = findings.framing or self.backbone.reading.framing
            self.backbone.reading.max_length = findings.max_length or self.backbone.reading.max_length

    def forward_pass(self, rows: Texts, update: Update) -> ScoredBatch:
        return ScoredBatch(rows=rows, scores=self.backbone(rows)[:, 0], **update.totals)

    def loss(self, batch: ScoredBatch) -> Tensor:
        scores, targets = batch.scores, batch.rows.extras["scores"]
        if self.objective == "pairs":
            margin = scores[0::2] - scores[1::2]
            batch.log("accuracy", batch.pair_mean((margin.sign() + 1) / 2))
            return batch.pair_mean(bradley_terry_loss(margin))
        if self.objective == "labels":
            batch.log("accuracy", batch.sequence_mean(((scores > 0) == targets.bool()).float()))
            return batch.sequence_mean(F.binary_cross_entropy_with_logits(scores, targets, reduction="none"))
        return batch.sequence_mean((scores - targets).square())

    def evaluate(self, batch: Batch) -> Evaluation:
        return losses_of(self, batch.rows, self.loss_unit, self._describe)

    def _describe(self, batch: ScoredBatch) -> list[Sample]:
        scores = batch.scores.sigmoid() if self.backbone.reading.sigmoid else batch.scores
        columns = (batch.rows.prompts, batch.rows.replies, scores.tolist(), batch.rows.extras["scores"].tolist())
        return [
            dict(zip(("prompt", "response", "reward", "target"), row, strict=True))
            for row in zip(*columns, strict=True)
        ]

    def predict(self, batch: Batch) -> list[Sample]:
        rows: Any = batch.rows
        size = self.micro_batch_size
        scored = [self.forward_pass(piece, Update(piece, 1, 1)) for piece in rows.split(size)] if rows else []
        return [
            {name: sample[name] for name in ("prompt", "response", "reward")} | {"origin": origin}
            for piece in scored
            for sample, origin in zip(self._describe(piece), piece.rows.origins, strict=True)
        ]

    def summarise(self, means: dict[str, float], samples: list[Sample]) -> dict[str, float]:
        scores, targets = (torch.tensor([sample[key] for sample in samples]) for key in ("reward", "target"))
        if self.objective == "pairs":
            # Scores compare only within a pair, so rank the margins, taken both ways round.
            margin = scores[0::2] - scores[1::2]
            scores = torch.stack([margin, -margin], 1).flatten()
        elif self.objective == "labels":
            means["accuracy"] = float(binary_accuracy(scores, targets.long()))
        elif targets.unique().numel() > 1:
            means["correlation"] = float(pearson_corrcoef(scores, targets))
            middle = targets.mean()  # Accuracy and AUROC are then about which side of the mean a row is on.
            means["accuracy"] = float(binary_accuracy((scores > middle).long(), (targets > middle).long()))
        if targets.unique().numel() > 1:
            ranks = scores.unique(return_inverse=True)[1] / len(scores)  # in [0, 1], with no saturation
            means["auroc"] = float(binary_auroc(ranks, (targets > targets.mean()).long()))
        return means

    def score(self, prompts: list[Prompt], completions: list[Reply], **columns: Any) -> Tensor:
        """`[N]`: what `Classifier` gives with this model's export. After training on labels, a probability.

        A completion is text, a message, or a list of messages. `images`, `tools`, `system` and
        `chat_template_kwargs` may each be given as a list with a value for each row.
        """
        back_to_its_device(self)
        prompts = with_their_images(prompts, columns)
        scores = self.backbone.logits(prompts, completions, self.micro_batch_size or 32, columns)
        return scores[:, 0].sigmoid() if self.backbone.reading.sigmoid else scores[:, 0]

    def saved_state(self) -> dict[str, Any]:
        return super().saved_state() | {"objective": self.objective} | self.backbone.reading.saved()

    def restore_state(self, state: dict[str, Any]) -> None:
        super().restore_state(state)
        if not running_fit(self):  # In a fit, the data has already settled these.
            self.objective = self._kept_objective = state["objective"] or self.objective
            self.backbone.reading = self.backbone.reading.restored(state)
