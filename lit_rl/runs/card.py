"""An export's README: the Hub's metadata, the results, and code that uses the model as training did."""

import json
import os
import re
from typing import Any, cast

from huggingface_hub import EvalResult, ModelCardData

from lit_rl.models.adapters import BASE_FOLDER
from lit_rl.models.network import Network
from lit_rl.models.scorer import Scorer
from lit_rl.models.towers import lacks_classifier, sees
from lit_rl.runs.lineage import parent_of
from lit_rl.runs.module import Module
from lit_rl.runs.stored_start import generates
from lit_rl.text.codec import Codec

_ADAPTER_ON_OWN_CLASSIFIER = """body = AutoModel.from_pretrained(base, num_labels=1)
model = Scorer(body.config).to(body.dtype)
model.model = body
model = PeftModel.from_pretrained(model, folder)"""
_CHAT = "tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors='pt'{})"
_MODELS = ("policy", "backbone", "tokenizer", "reference", "teacher")
# The Hub's name for what each of transformers' classes does. It has none of its own for an encoder-decoder.
_PIPELINES = {"ImageTextToText": "image-text-to-text", "SequenceClassification": "text-classification"}


def model_card(module: Module, manifest: dict[str, Any], carries_base: bool) -> str:
    network, state = module.network, dict(manifest["state"])
    title = f"{network.core.config.model_type}, tuned with {manifest['algorithm']}"
    validated = state.pop("validated", {})
    results = {
        name.removeprefix("val/"): float(f"{value:.6g}")
        for name, value in validated.get("metrics", {}).items()
        if "/confusion/" not in name
    }
    use = _generating(module.codec) if generates(module) else _scoring(cast(Scorer, network))
    code = f"{_loading(network, manifest['adapter'], carries_base)}\n\n{use}".replace("`", "\\x60")
    settings = {  # A card is for publishing, and a path means nothing elsewhere.
        name: "a local folder" if name in _MODELS and os.path.isabs(value or "") else value
        for name, value in manifest["settings"].items()
    }
    details = json.dumps(settings | state, indent=2).replace("`", "\\u0060")
    return f"""---
{_metadata(network, manifest, title, results, carries_base).to_yaml()}
---

# {title}

{_origin(network, manifest, carries_base)}
{_results(state.get("step"), validated.get("best_by"), results)}
## Use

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


def _metadata(
    network: Network, manifest: dict[str, Any], title: str, results: dict[str, float], carries_base: bool
) -> ModelCardData:
    task, base = _PIPELINES.get(_task(network.core), "text-generation"), manifest["base_model"]
    data = {"dataset_type": "custom", "dataset_name": "The run's validation rows", "dataset_split": "validation"}
    scores = [EvalResult(task, metric_type=name, metric_value=x, **cast(Any, data)) for name, x in results.items()]
    # An adapter that lies on another export does not fit the Hub model that both descend from.
    fits_base = manifest["adapter"] and not carries_base
    return ModelCardData(
        library_name="peft" if manifest["adapter"] else "transformers",
        pipeline_tag=task,
        base_model=base,
        base_model_relation=base and ("adapter" if fits_base else "finetune"),
        tags=["lit_rl", manifest["algorithm"].lower()],
        model_name=title if scores else None,
        eval_results=scores or None,
    )


def _origin(network: Network, manifest: dict[str, Any], carries_base: bool) -> str:
    base = manifest["base_model"]
    text = "This model was trained with lit_rl" + (f", and descends from `{base}`." if base else ".")
    if carries_base:
        return f"{text} It is an adapter for the model in `{BASE_FOLDER}/`."
    if manifest["adapter"] and os.path.isabs(parent_of(network)):
        return (
            f"{text} It is an adapter for a model in a local folder, which is not included. On another machine, "
            "set `base_model_name_or_path` in `adapter_config.json` to that model's name or folder."
        )
    return text


def _results(step: int | None, best_by: str | None, results: dict[str, float]) -> str:
    lines = []
    if step:
        chosen = f", which had the run's best {_escaped(best_by)} in validation" if best_by else ""
        lines += ["", f"These are the weights after step {step}{chosen}."]
    if results:
        lines += ["", "## Results", "", "| Metric on the run's validation rows | Value |", "|---|---|"]
        lines += [f"| {_escaped(name)} | {value:.4g} |" for name, value in results.items()]
    return "\n".join([*lines, ""])


def _escaped(name: str) -> str:
    """Users name their rewards and their sets, and no name may be read as Markdown."""
    return re.sub(r"[^\w /@.-]", lambda found: f"&#{ord(found[0])};", name)


def _task(core: Any) -> str:
    task = "Seq2SeqLM" if core.config.is_encoder_decoder else "ImageTextToText" if sees(core.config) else "CausalLM"
    return task if core.can_generate() else "SequenceClassification"


def _loading(network: Network, adapter: bool, carries_base: bool) -> str:
    core, task = network.core, _task(network.core)
    more, labels = (", GenerationConfig", "") if core.can_generate() else ("", ", num_labels=1")
    named = "PeftConfig.from_pretrained(folder).base_model_name_or_path"
    find_base = f"base = folder + '/{BASE_FOLDER}'" if carries_base else f"base = {named}"
    import_peft = f"from peft import {'' if carries_base else 'PeftConfig, '}PeftModel"
    if task == "SequenceClassification" and lacks_classifier(core.config):
        from lit_rl.models.classifiers import family_base

        lines = [import_peft] * adapter + _own_classifier(family_base(type(core.config)), adapter)
        lines += [find_base, _ADAPTER_ON_OWN_CLASSIFIER] if adapter else ["model = Scorer.from_pretrained(folder)"]
    elif not adapter:
        lines = [f"from transformers import AutoModelFor{task}, AutoTokenizer", ""]
        lines += [f"model = AutoModelFor{task}.from_pretrained(folder)"]
    elif carries_base or task == "ImageTextToText":
        lines = [import_peft, f"from transformers import AutoModelFor{task}, AutoTokenizer{more}", "", find_base]
        lines += [f"model = AutoModelFor{task}.from_pretrained(base{labels})"]
        if network.new_embeddings:
            lines += [f"model.resize_token_embeddings({len(core.get_input_embeddings().weight)})"]
        lines += ["model = PeftModel.from_pretrained(model, folder)"]
    else:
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
    lines = [f"from transformers import {'AutoModel, ' * adapter}AutoTokenizer"]
    lines += ["from transformers.modeling_layers import GenericForSequenceClassification"]
    lines += [f"from {base.__module__} import {base.__name__}", ""]
    lines += ["# transformers has no classifier for this family, but it has the parts of one."]
    return [*lines, f"class Scorer(GenericForSequenceClassification, {base.__name__}): pass", ""]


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
