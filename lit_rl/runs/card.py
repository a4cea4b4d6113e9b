"""An export's README, whose code uses the model in plain transformers or peft as training did."""

import json
import os
from typing import Any, cast

from lit_rl.models.scorer import Scorer
from lit_rl.models.towers import lacks_classifier, sees
from lit_rl.runs.module import Module
from lit_rl.runs.stored_start import generates
from lit_rl.text.codec import Codec

_ADAPTER_ON_WHOLE_MODEL = """base = PeftConfig.from_pretrained(folder).base_model_name_or_path
model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), folder)"""
_ADAPTER_ON_OWN_CLASSIFIER = """base = PeftConfig.from_pretrained(folder).base_model_name_or_path
body = AutoModel.from_pretrained(base, num_labels=1)
model = Scorer(body.config).to(body.dtype)
model.model = body
model = PeftModel.from_pretrained(model, folder)"""
_CHAT = "tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors='pt'{})"


def model_card(module: Module, manifest: dict[str, Any]) -> str:
    core, source = module.network.core, manifest["source"]
    use = _generating(module.codec) if generates(module) else _scoring(cast(Scorer, module.network))
    code = f"{_loading(core, manifest['adapter'])}\n\n{use}".replace("`", "\\x60")
    base = f"base_model: {json.dumps(source)}\n" if source and not os.path.isabs(source) else ""
    details = json.dumps(manifest["settings"] | manifest["state"], indent=2).replace("`", "\\u0060")
    return f"""---
library_name: {"peft" if manifest["adapter"] else "transformers"}
{base}tags: [lit_rl, {manifest["algorithm"].lower()}]
---

# {core.config.model_type}, tuned with {manifest["algorithm"]}

```python
folder = "path/to/this/folder"
{code}
```
{_with_an_image(module)}
`lit_rl.load("path/to/this/folder")` also restores any heads, and the way that prompts were framed.

## Settings

```json
{details}
```
"""


def _loading(core: Any, adapter: bool) -> str:
    task = "Seq2SeqLM" if core.config.is_encoder_decoder else "ImageTextToText" if sees(core.config) else "CausalLM"
    task = task if core.can_generate() else "SequenceClassification"
    if task == "SequenceClassification" and lacks_classifier(core.config):
        from lit_rl.models.classifiers import family_base

        lines = _own_classifier(family_base(type(core.config)), adapter)
    elif not adapter:
        lines = [f"from transformers import AutoModelFor{task}, AutoTokenizer", ""]
        lines += [f"model = AutoModelFor{task}.from_pretrained(folder)"]
    elif task == "ImageTextToText":
        lines = ["from peft import PeftConfig, PeftModel"]
        lines += [f"from transformers import AutoModelFor{task}, AutoTokenizer, GenerationConfig", ""]
        lines += [_ADAPTER_ON_WHOLE_MODEL]
    else:
        more, labels = (", GenerationConfig", "") if core.can_generate() else ("", ", num_labels=1")
        lines = [f"from peft import AutoPeftModelFor{task}", f"from transformers import AutoTokenizer{more}", ""]
        lines += [f"model = AutoPeftModelFor{task}.from_pretrained(folder{labels})"]
    lines += ["tokenizer = AutoTokenizer.from_pretrained(folder)"]
    # peft takes the configs from the base model, which does not know where this one stops or what it pads with.
    if adapter and core.can_generate():
        lines += ["model.generation_config = GenerationConfig.from_pretrained(folder)"]
    elif adapter:
        lines += ["model.config.pad_token_id = model.config.get_text_config().pad_token_id = tokenizer.pad_token_id"]
    return "\n".join(lines)


def _own_classifier(base: type, adapter: bool) -> list[str]:
    lines = ["from peft import PeftConfig, PeftModel"] * adapter
    lines += [f"from transformers import {'AutoModel, ' * adapter}AutoTokenizer"]
    lines += ["from transformers.modeling_layers import GenericForSequenceClassification"]
    lines += [f"from {base.__module__} import {base.__name__}", ""]
    lines += ["# transformers has no classifier for this family, but it has the parts of one."]
    lines += [f"class Scorer(GenericForSequenceClassification, {base.__name__}): pass", ""]
    return [*lines, _ADAPTER_ON_OWN_CLASSIFIER if adapter else "model = Scorer.from_pretrained(folder)"]


def _generating(codec: Codec) -> str:
    framing = codec.framing
    if framing.makes_chats:
        tools = f"tools = {list(framing.tools)!r}\n" if framing.tools else ""
        inputs = f"{tools}chat = [{{'role': 'user', 'content': 'hello'}}]\n"
        inputs += f"inputs = {_CHAT.format(', tools=tools' if tools else '')}"
    else:
        special = "" if framing.add_special_tokens else ", add_special_tokens=False"
        inputs = f"inputs = tokenizer({codec.plain_prompt('hello')!r}{special}, return_tensors='pt')"
        inputs += f"\n# For a list of messages: inputs = {_CHAT.format('')}" * bool(codec.tokenizer.chat_template)
    return f"""{inputs}
output = model.generate(input_ids=inputs['input_ids'], attention_mask=inputs['attention_mask'], max_new_tokens=20)
print(tokenizer.decode(output[0]))"""


def _with_an_image(module: Module) -> str:
    """A second block, which goes on from the first."""
    if not (module.network.processing and module.tokenizer.chat_template):
        return ""
    if generates(module):
        tools = ", tools=tools" if module.codec.framing.tools else ""
        reply, options = "", f", add_generation_prompt=True{tools}"
        use = "print(processor.decode(model.generate(**inputs, max_new_tokens=20)[0]))"
    else:
        reply, options = ", {'role': 'assistant', 'content': [{'type': 'text', 'text': 'a square'}]}", ""
        use = f"scores = model(**inputs).logits[:, 0]{'.sigmoid()' * cast(Scorer, module.network).reading.sigmoid}"
    return f"""
With an image:

```python
from PIL import Image
from transformers import AutoProcessor

processor = AutoProcessor.from_pretrained(folder)
image = Image.new('RGB', (64, 64), 'red')  # or transformers.image_utils.load_image('photo.jpg')
parts = [{{'type': 'image', 'image': image}}, {{'type': 'text', 'text': 'what is it?'}}]
chat = [{{'role': 'user', 'content': parts}}{reply}]
inputs = processor.apply_chat_template(chat{options}, tokenize=True, return_dict=True, return_tensors='pt')
{use}
```
"""


def _scoring(scorer: Scorer) -> str:
    reading, lines = scorer.reading, ["prompts, replies = ['hello', 'how are you?'], ['hi', 'fine']"]
    prompts = "prompts"
    if reading.reads == "completion":
        texts = "replies"
    elif reading.framing.makes_chats and scorer.tokenizer.chat_template:
        chat = "[{'role': 'user', 'content': p}, {'role': 'assistant', 'content': r}]"
        lines += [f"chats = [{chat} for p, r in zip(prompts, replies)]"]
        texts = "tokenizer.apply_chat_template(chats, tokenize=False), add_special_tokens=False"
    else:
        if reading.framing.makes_chats:  # Without a template, each message is a line.
            system = reading.framing.system_prompt
            prompts = f"[{'' if system is None else repr(system + chr(10)) + ' + '}p + '\\n' for p in prompts]"
        texts = f"{prompts}, replies" if reading.reads == "pair" else f"[p + r for p, r in zip({prompts}, replies)]"
    lines += [f"inputs = tokenizer({texts}, padding=True, return_tensors='pt')"]
    return "\n".join([*lines, f"scores = model(**inputs).logits[:, 0]{'.sigmoid()' * reading.sigmoid}"])
