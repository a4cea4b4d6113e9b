"""From a name, a folder or an object to a transformers model that is ready to train."""

import copy
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file, find_adapter_config_file

from lit_rl.errors import UsageError, require, require_choice
from lit_rl.models.quantize import head_layers, import_bitsandbytes, keep_gradients, nf4_options

# PathLike comes last, or the command line would take a `class_path` entry for a path.
Source = str | torch.nn.Module | os.PathLike
Lora = dict[str, Any] | Any  # or a peft config, which is slow to import; the dict allows --model.lora.r
DTYPES = {
    "float32": torch.float32,
    "fp32": torch.float32,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
    "float16": torch.float16,
    "fp16": torch.float16,
}
# An exported adapter keeps its base model in this subfolder when the base has no name of its own.
BASE_FOLDER = "base"


@dataclass
class Loaded:
    """A model, and where its frozen weights can be found again. An object has no `source`."""

    model: Any
    source: str | None = None
    fingerprint: str | None = None
    untrained: tuple[str, ...] = ()


def resolve_name(name: str | os.PathLike) -> str:
    """A folder's absolute path, so that it can be found from elsewhere, or a hub name as it is."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.is_dir() else os.fspath(name)


def resolve_dtype(dtype: str | torch.dtype | None) -> torch.dtype:
    if isinstance(dtype, torch.dtype):
        return dtype
    name = (dtype or "float32").removeprefix("torch.")
    require_choice("dtype", name, DTYPES)
    return DTYPES[name]


@contextmanager
def _explained(what: str, name: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        mend = "Give a hub name, or a folder written by `save_pretrained` or `export`."
        if (Path(name) / "export").is_dir():
            mend = f"That is a run folder: use {Path(name) / 'export'}."
        elif not os.path.exists(name) and os.path.isdir(os.path.dirname(name)):
            mend = f"There is no such folder in {os.path.dirname(name)}. Check the path."
        raise UsageError(f"Cannot load the {what} {name!r}. {mend} ({cause})") from error


def load_tokenizer(tokenizer: Any, model: Any, trust_remote_code: bool = False) -> Any:
    """The given tokenizer, or else the one that is stored with `model` (a name or an object)."""
    if tokenizer is None:
        tokenizer = model if isinstance(model, str | os.PathLike) else model.name_or_path
        require(tokenizer, "This model was not loaded by name, so it has no tokenizer. Pass `tokenizer`.")
    if not isinstance(tokenizer, str | os.PathLike):
        return tokenizer
    name = resolve_name(tokenizer)
    with _explained("tokenizer", name):
        if not (Path(name) / "tokenizer_config.json").exists():
            name = _adapter_base(name) or name
        loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    # For a folder without tokenizer files, transformers makes up one with next to no vocabulary.
    files = {"tokenizer.json", *loaded.vocab_files_names.values()}
    found = not os.path.isdir(name) or not loaded.vocab_files_names or files & set(os.listdir(name))
    require(found, f"{name} holds no tokenizer. Pass `tokenizer`.")
    return loaded


def load_model(
    source: Any,
    *,
    classifier: dict[str, Any] | None = None,
    lora: Any = None,
    quantize: str | None = None,
    dtype: torch.dtype = torch.float32,
    trust_remote_code: bool = False,
) -> Loaded:
    """Load a language model or, given `classifier` (its config overrides), a sequence classifier."""
    require_choice("quantize", quantize, (None, "nf4"))
    if not isinstance(source, str | os.PathLike):
        require(hasattr(source, "config"), f"Expected a name or a transformers model, not {type(source)}.")
        require(not quantize, "`quantize` applies while loading. Pass the model's name or folder instead.")
        if classifier and not is_adapted(source):
            source = _as_scorer(source)
        return _with_lora(Loaded(source), lora)

    name = resolve_name(source)
    with _explained("model", name):
        base = _adapter_base(name)
        adapted = base is not None or lora is not None
        require(adapted or not quantize, "4-bit weights cannot be trained. Add `lora`, such as {'r': 16}.")
        options = {"dtype": dtype if adapted else torch.float32, "trust_remote_code": trust_remote_code}
        if adapted:
            import_bitsandbytes()
        if quantize:
            options |= nf4_options(dtype)
        if base is not None and classifier is not None:
            classifier = classifier | _adapter_head(name)
        model, untrained = _load_weights(base or name, classifier, options)
        if base is not None:
            from peft import PeftModel

            model, untrained = PeftModel.from_pretrained(model, name, is_trainable=True), ()
            model.active_peft_config.base_model_name_or_path = base
    keep_gradients(model)
    fingerprint = "+".join(_fingerprint(part) for part in (base, name) if part)
    return _with_lora(Loaded(model, name, fingerprint, untrained), lora)


def load_encoder(source: Source) -> Any:
    """A model without a head, in fp32 and eval mode."""
    if isinstance(source, torch.nn.Module):
        return source.eval()
    with _explained("model", name := resolve_name(source)):
        return transformers.AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)


def blank_model(folder: str, classifier: bool, trust_remote_code: bool) -> Any:
    """An untrained model from the configs in `folder`, for a checkpoint's weights to fill."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    config.name_or_path = ""
    model = _auto_class(config, classifier).from_config(config, trust_remote_code=trust_remote_code)
    if not classifier:
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


def _auto_class(config: Any, classifier: bool) -> Any:
    task = "SequenceClassification" if classifier else "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    return getattr(transformers, f"AutoModelFor{task}")


def is_adapted(model: Any) -> bool:
    return hasattr(model, "get_base_model")


def set_precision(model: torch.nn.Module, frozen: torch.dtype) -> None:
    """Frozen matrices take the given type. What trains stays fp32, where small steps are not rounded away."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            low = not parameter.requires_grad and parameter.ndim > 1
            parameter.data = parameter.data.to(frozen if low else torch.float32)


def _as_scorer(model: Any) -> Any:
    """A one-output classifier as it is, or a new one on any other model's body."""
    if type(model).__name__.endswith("SequenceClassification") and model.config.num_labels == 1:
        return model
    config = copy.deepcopy(model.config)
    config.num_labels, config.problem_type = 1, None
    scorer = transformers.AutoModelForSequenceClassification.from_config(config)
    scorer.base_model.load_state_dict(model.base_model.state_dict(), strict=False)  # A pooler may be new.
    return scorer


def _adapter_base(name: str) -> str | None:
    if find_adapter_config_file(name) is None:
        return None
    if (Path(name) / BASE_FOLDER / "config.json").exists():
        return str(Path(name) / BASE_FOLDER)
    from peft import PeftConfig

    base = PeftConfig.from_pretrained(name).base_model_name_or_path
    require(base, f"The adapter {name!r} names no base model. Load it with peft, and pass the object.")
    return base


def _adapter_head(name: str) -> dict[str, Any]:
    """A classifier's adapter holds its own head, whose size the base model's config does not know."""
    from peft import load_peft_weights

    weights = load_peft_weights(name, device="cpu")
    heads = [w for key, w in weights.items() if key.endswith(("score.weight", "classifier.weight", "out_proj.weight"))]
    require(
        heads,
        f"The adapter {name!r} has no classification head. To train one, merge the adapter with "
        "`lit-rl export --merge`, and give the result to RewardModel.",
    )
    return {"num_labels": min(len(head) for head in heads)}


def _load_weights(name: str, classifier: dict[str, Any] | None, options: dict[str, Any]) -> tuple[Any, Any]:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=options["trust_remote_code"])
    if classifier is not None:
        options = {**options, **classifier, "ignore_mismatched_sizes": bool(classifier)}
    else:
        kind = (config.architectures or [""])[0]
        require(
            not kind.endswith(("Classification", "MaskedLM")),
            f"{name!r} is a {kind}, which cannot generate text. The policy must be a language model, such "
            "as distilbert/distilgpt2. To use a classifier as the reward, wrap it in `Classifier`.",
        )
    auto = _auto_class(config, classifier is not None)
    if classifier is not None and "quantization_config" in options:
        with torch.device("meta"):
            outline = auto.from_config(config, trust_remote_code=options["trust_remote_code"])
        options["quantization_config"].llm_int8_skip_modules = head_layers(outline)
    model, report = auto.from_pretrained(name, output_loading_info=True, **options)
    untrained = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
    require(
        classifier is not None or not untrained,
        f"{name!r} lacks weights that a language model needs ({', '.join(untrained[:3])}). "
        "Choose a checkpoint that was trained to generate text.",
    )
    return model, tuple(untrained)


def _with_lora(loaded: Loaded, lora: Any) -> Loaded:
    if lora is None:
        return loaded
    import_bitsandbytes()
    import peft

    model = loaded.model
    if is_adapted(model):
        asked = lora if isinstance(lora, dict) else lora.to_dict()
        for key in ("r", "lora_alpha"):
            current = getattr(model.active_peft_config, key)
            require(
                asked.get(key, current) == current,
                f"The model already has an adapter with {key}={current}, but `lora` has {asked.get(key)}. "
                "Leave `lora` out to go on training that adapter, or export it with merge=True first.",
            )
        return loaded

    scores = type(model).__name__.endswith("Classification")
    task = "SEQ_CLS" if scores else "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    try:
        settings = {"target_modules": "all-linear", **lora} if isinstance(lora, dict) else lora.to_dict()
        config = peft.get_peft_config({"peft_type": "LORA", **settings, "task_type": task})
        # Freshly initialised layers must train and be saved, or the adapter would rest on random weights.
        fresh = {key.split(".")[key.startswith(model.base_model_prefix + ".")] for key in loaded.untrained}
        config.modules_to_save = sorted({*(config.modules_to_save or ()), *fresh}) or None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it rightly for each layer.
            loaded.model = peft.get_peft_model(model, config)
    except (TypeError, ValueError) as error:
        linear = (name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear | Conv1D))
        layers = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linear))
        hint = f" This model's linear layers are {layers}." if "Target module" in str(error) else ""
        raise UsageError(f"`lora` takes the arguments of peft's LoraConfig, and these failed: {error}{hint}") from error
    return loaded


def _fingerprint(name: str) -> str:
    """A hash of the weight files, which does not depend on the device or type that they are loaded to."""
    folder = Path(find_adapter_config_file(name) or cached_file(name, "config.json")).parent
    digest = xxhash.xxh3_128()
    for pattern in ("model*.safetensors", "pytorch_model*.bin", "adapter_model.*"):
        if files := sorted(folder.glob(pattern)):
            break
    for file in files:
        with file.open("rb") as stream:
            while block := stream.read(2**22):
                digest.update(block)
    return digest.hexdigest()
