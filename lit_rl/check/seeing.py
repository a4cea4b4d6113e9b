"""The same checks on models that see, with rows that have one image, two and none."""

import random
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from lit_rl.check import subjects
from lit_rl.check.invariants import PROMPTS, VOCABULARY, Case
from lit_rl.models.towers import placeholders, set_vision

# The tokens that follow the numbers, by the names that the family's config has for them.
TOKENS = {
    "gemma3": {"image": "<image>", "boi": "<image_start>", "eoi": "<image_end>"},
    "qwen3_vl": {name: f"<|{name}|>" for name in ("image", "video", "vision_start", "vision_end")},
}
MARKERS = {"gemma3": "<image_start>", "qwen3_vl": "<|vision_start|><|image|><|vision_end|>"}
TEMPLATE = (
    "{% for m in messages %}{% for part in ([{'text': m.content}] if m.content is string else m.content) %}"
    "{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ '</s>' if m.role == 'assistant' else ' 2' }}{% endfor %}"
)
SIZES = [[(48, 32)], [(32, 48), (48, 32)], []]  # of each row's images


class SeeingCase(Case):
    def model(self) -> Any:
        ids = {f"{name}_token_id": VOCABULARY + i for i, name in enumerate(TOKENS[self.family])}
        text: dict[str, Any] = subjects.LLAMA | {"vocab_size": VOCABULARY + len(ids), "head_dim": 64}
        text |= {"pad_token_id": subjects.PAD, "bos_token_id": subjects.EOS, "eos_token_id": subjects.EOS}
        vision: dict[str, Any] = {"hidden_size": 128, "intermediate_size": 128, "patch_size": 4}
        if self.family == "gemma3":
            text |= {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
            vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "vision_use_head": False}
            ids = {name.replace("_id", "_index"): value for name, value in ids.items()} | {"mm_tokens_per_image": 16}
        else:
            text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [12, 10, 10]}}
            vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 256, "deepstack_visual_indexes": [0]}
        model = subjects.random_model(self.family, self.device, text_config=text, vision_config=vision, **ids)
        if self.family == "gemma3":  # At zero, as it starts, every image would look the same.
            torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.02)
        set_vision(model, "frozen", adapted=False)
        return model

    def processor(self) -> Any:
        tokenizer = subjects.number_tokenizer(VOCABULARY)
        tokenizer.add_tokens(list(TOKENS[self.family].values()), special_tokens=True)
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer.backend_tokenizer,
            extra_special_tokens={f"{name}_token": token for name, token in TOKENS[self.family].items()},
            **tokenizer.special_tokens_map,
        )
        shared = {"tokenizer": tokenizer, "chat_template": TEMPLATE.replace("MARKER", MARKERS[self.family])}
        if self.family == "gemma3":
            pixels = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
            return transformers.Gemma3Processor(pixels, image_seq_length=16, **shared)

        class WithoutVideos(transformers.Qwen3VLProcessor):  # Those need torchvision.
            def __init__(self, image_processor: Any, tokenizer: Any, chat_template: str) -> None:
                super().__init__(image_processor, tokenizer, chat_template=chat_template)

        size = {"shortest_edge": 64, "longest_edge": 4096}
        return WithoutVideos(transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size), **shared)

    def module(self, algorithm: Any, model: Any = None, **settings: Any) -> Any:
        processor = self.processor()
        return super().module(algorithm, model, tokenizer=processor.tokenizer, processor=processor, **settings)

    def rows(self, rows: list[Any]) -> list[Any]:
        rows = [{"prompt": [{"role": "user", "content": row}]} if isinstance(row, str) else row for row in rows]
        return [row | {"images": _images(i)} for i, row in enumerate(rows)]

    def plain_logits(self, model: Any, row: int, reply: list[int], sampled: bool) -> Tensor:
        images = _images(row)
        prompt = MARKERS[self.family] * len(images) + subjects.text([*PROMPTS[row], 2])
        inputs = self.processor()(text=[prompt], images=[images] if images else None, return_tensors="pt")
        inputs["input_ids"] = torch.tensor([inputs["input_ids"][0].tolist() + reply[:-1]])
        for name in inputs.keys() & {"attention_mask", "token_type_ids", "mm_token_type_ids"}:
            inputs[name] = F.pad(inputs[name], (0, len(reply) - 1), value=int(name == "attention_mask"))
        logits = model(**inputs.to(model.device)).logits[0]
        never = torch.tensor(placeholders(model.config), device=model.device)
        return logits.index_fill(1, never, -1e9) if sampled else logits


def _images(row: int) -> list[Any]:
    from PIL import Image

    noise = random.Random(row)
    return [Image.frombytes("RGB", size, noise.randbytes(3 * size[0] * size[1])) for size in SIZES[row]]
