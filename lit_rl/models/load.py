"""From a name, a folder or an object to a transformers model that is ready to train."""

import copy
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from safetensors import SafetensorError
from transformers.utils import cached_file, find_adapter_config_file

from lit_rl.errors import UsageError, require, require_choice
from lit_rl.internals import forget_conversions
from lit_rl.models.adapters import SavedAdapter, adapter_base, initialisation, is_adapted, with_lora
from lit_rl.models.deferred import finish_loading, loading_deferred
from lit_rl.models.outline import outline, outlining, stand_in_tokenizer
from lit_rl.models.quantize import (
    back_on_cpu,
    dequantising,
    head_layers,
    import_bitsandbytes,
    is_quantised,
    keep_gradients,
    require_bitsandbytes,
    stored_quantisation,
    to_nf4,
)
from lit_rl.models.towers import VISION, lacks_classifier, sees, set_vision, tower_parts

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


@dataclass
class Loaded:
    """A model, and where its frozen weights can be found again.

    Args:
        source: The name that gives these weights. An object has none.
        untrained: The weights that were not in the source.
        whole: If the model also sees, the name that gives it with all its parts. They may not all be loaded.
        new_embeddings: Whether an adapter brought embeddings of its own, which must stay with it.
    """

    model: Any
    source: str | None = None
    fingerprint: str | None = None
    untrained: tuple[str, ...] = ()
    whole: str | None = None
    new_embeddings: bool = False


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
def reading(path: object) -> Iterator[None]:
    """Turn a failure to parse a saved file into a message."""
    try:
        yield
    except Exception as error:
        damage = SafetensorError, json.JSONDecodeError, UnicodeDecodeError
        if not isinstance(error, damage) and not isinstance(error.__context__, damage):  # transformers wraps some
            raise
        raise UsageError(
            f"{path} is truncated or damaged. Copy or download it again, or export the run again to a new folder. "
            f"({error})"
        ) from error


@contextmanager
def _explained(what: str, name: str) -> Iterator[None]:
    try:
        with reading(f"A file of the {what} {name!r}"):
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
    try:
        return _read_tokenizer(resolve_name(tokenizer), trust_remote_code)
    except UsageError:
        if outlining.get() and tokenizer is model:
            return stand_in_tokenizer()
        raise


def processor_stored_with(source: Any) -> str | None:
    """The name under which a model, or an adapter's base, has a processor."""
    name = resolve_name(source) if isinstance(source, str | os.PathLike) else source.name_or_path
    for file in ("processor_config.json", "preprocessor_config.json") if name else ():
        with suppress(OSError):
            if cached_file(name, file):
                return name
    base = adapter_base(name) if name and isinstance(source, str | os.PathLike) else None
    return processor_stored_with(base) if base else None


def _read_tokenizer(name: str, trust_remote_code: bool) -> Any:
    with _explained("tokenizer", name):
        if not (Path(name) / "tokenizer_config.json").exists():
            name = adapter_base(name) or name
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
    frozen: bool = False,
    vision: str | None = None,
) -> Loaded:
    """Load a language model or, given `classifier` (its config overrides), a sequence classifier.

    A model that will stay `frozen` needs no adapter to be quantised or to take `dtype`. A vision part is frozen unless
    `vision` is "trained". Any `vision` loads it even where the language model has a class of its own.
    """
    require_choice("quantize", quantize, (None, "nf4"))
    require_choice("vision", vision, VISION)
    if not isinstance(source, str | os.PathLike):
        require(hasattr(source, "config"), f"Expected a name or a transformers model, not {type(source)}.")
        require(not quantize, "`quantize` applies while loading. Pass the model's name or folder instead.")
        if classifier and not is_adapted(source):
            source = _as_scorer(source)
        return Loaded(_ready(source, lora, (), vision, frozen))

    name = resolve_name(source)
    with _explained("model", name):
        base = adapter_base(name)
        adapter = None if base is None else SavedAdapter(name, base)
        adapted = adapter is not None or lora is not None or frozen
        require(adapted or not quantize, "4-bit weights cannot be trained. Add `lora`, such as {'r': 16}.")
        options = {"dtype": dtype if adapted else torch.float32, "trust_remote_code": trust_remote_code}
        if adapted:
            import_bitsandbytes()
        if quantize:
            require_bitsandbytes()
        if adapter and classifier is not None:
            classifier = classifier | {"num_labels": adapter.labels()}
        config = transformers.AutoConfig.from_pretrained(base or name, trust_remote_code=trust_remote_code)
        auto = _auto_class(config, classifier is not None, whole=adapter.on_whole_model if adapter else bool(vision))
        model, untrained = _load_weights(base or name, config, auto, classifier, options, bool(quantize))
        if quantize and not outlining.get() and not any(map(is_quantised, model.modules())):
            to_nf4(model, dtype, _unquantised(model, classifier is not None))
        new_embeddings = bool(adapter and adapter.embeddings(model))
        if adapter:
            model, untrained = adapter.put_on(model), ()
    keep_gradients(model)
    model = _ready(model, lora, untrained, vision, frozen)
    fingerprint = "+".join(fingerprint_of(part) for part in (base, name) if part and not outlining.get())
    # The fast PiSSA leaves base weights that depend on chance, so no name gives them again.
    repeatable = not initialisation(model).startswith("pissa_niter")
    require(
        repeatable or not adapter,
        f"{name!r} was trained with the fast PiSSA, on a random change to its base that was not saved, so its model "
        "cannot be restored. Save it with peft's path_initial_model_for_weight_conversion, or merge it before saving.",
    )
    whole = (base or name) if classifier is None and sees(config) else None
    return Loaded(model, name if repeatable else None, fingerprint, untrained, whole, new_embeddings)


def _ready(model: Any, lora: Any, untrained: tuple[str, ...], vision: str | None, frozen: bool) -> Any:
    """With its adapter, and its vision part set to train or not."""
    model = model if lora is None else with_lora(model, lora, untrained, vision == "trained")
    if not frozen:
        set_vision(model.get_base_model() if is_adapted(model) else model, vision, is_adapted(model))
    return model


def _unquantised(model: Any, is_classifier: bool) -> list[str] | None:
    """None leaves it to transformers, which skips the head. A vision part is small, and loses much in 4 bits."""
    tower, head = list(tower_parts(model)), model.get_output_embeddings()
    if is_classifier:
        return [*head_layers(model), *tower]
    return [*tower, *(name for name, layer in model.named_modules() if layer is head)] if tower else None


def load_encoder(source: Source) -> Any:
    """A model without a head, in fp32 and eval mode."""
    if isinstance(source, torch.nn.Module):
        return source.eval()
    with _explained("model", name := resolve_name(source)):
        if outlining.get():
            return outline(transformers.AutoModel, transformers.AutoConfig.from_pretrained(name), torch.float32)
        return transformers.AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)


def load_whole(name: str, trust_remote_code: bool) -> Any:
    """A model that also sees, with all its parts."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    options = {"trust_remote_code": trust_remote_code}
    return _load_weights(name, config, _auto_class(config, classifier=False, whole=True), None, options)[0]


def blank_model(folder: str, classifier: bool, trust_remote_code: bool) -> Any:
    """An untrained model from the configs in `folder`, for a checkpoint's weights to fill."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    config.name_or_path = ""
    model = _auto_class(config, classifier, whole=True).from_config(config, trust_remote_code=trust_remote_code)
    if not classifier:
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


def _auto_class(config: Any, classifier: bool, whole: bool = False) -> Any:
    """For a model that also sees, the class of its language model alone, if there is one and not `whole`."""
    if classifier and lacks_classifier(config):
        from lit_rl.models.classifiers import made_for

        return made_for(config.__class__)
    task = "SequenceClassification" if classifier else "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    if task == "CausalLM" and sees(config) and (whole or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        task = "ImageTextToText"
    return getattr(transformers, f"AutoModelFor{task}")


def _as_scorer(model: Any) -> Any:
    """A one-output classifier as it is, or a new one on any other model's body."""
    if type(model).__name__.endswith("SequenceClassification") and model.config.num_labels == 1:
        return model
    config = copy.deepcopy(model.config)
    config.num_labels, config.problem_type = 1, None
    scorer = _auto_class(config, classifier=True).from_config(config)
    scorer.base_model.load_state_dict(model.base_model.state_dict(), strict=False)  # A pooler may be new.
    return scorer


def _load_weights(
    name: str,
    config: Any,
    auto: Any,
    classifier: dict[str, Any] | None,
    options: dict[str, Any],
    quantised: bool = False,
) -> tuple[Any, Any]:
    kind = (config.architectures or [""])[0]
    if classifier is not None and lacks_classifier(config) and not kind.endswith("Classification"):
        from lit_rl.models.classifiers import on_body_of

        model, _ = _load_weights(name, config, _auto_class(config, False, whole=True), None, options, quantised)
        return on_body_of(model, classifier), ("score.weight",)
    if classifier is not None:
        options = {**options, **classifier, "ignore_mismatched_sizes": bool(classifier)}
    else:
        require(
            not kind.endswith(("Classification", "MaskedLM")),
            f"{name!r} is a {kind}, which cannot generate text. The policy must be a language model, such "
            "as distilbert/distilgpt2. To use a classifier as the reward, wrap it in `Classifier`.",
        )
    if outlining.get():
        config.update(classifier or {})
        return outline(auto, config, options["dtype"], quantised, options["trust_remote_code"]), ()
    with nullcontext() if stored_quantisation(config) else loading_deferred():
        model, report = auto.from_pretrained(name, output_loading_info=True, **dequantising(config) | options)
    finish_loading(model)
    if dequantising(config):
        forget_conversions(model)
    scales = sorted(key for key in report["unexpected_keys"] if "weight_scale" in key)
    require(
        not scales,
        f"{name!r} has quantised weights, whose scales ({', '.join(scales[:1])}) transformers did not apply. "
        "Use the model's bf16 version.",
    )
    untrained = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
    require(
        classifier is not None or not untrained,
        f"{name!r} lacks weights that a language model needs ({', '.join(untrained[:3])}). "
        "Choose a checkpoint that was trained to generate text.",
    )
    return back_on_cpu(model), tuple(untrained)


def fingerprint_of(name: str) -> str:
    """A hash of the weight files, which does not depend on the device or type that they are loaded to."""
    folder = Path(find_adapter_config_file(name) or cached_file(name, "config.json")).parent
    digest = xxhash.xxh3_128()
    for pattern in ("model*.safetensors", "pytorch_model*.bin", "adapter_model.*"):
        if files := sorted(folder.glob(pattern)):
            break
    for file in files:
        with file.open("rb") as stream:
            hashlib.file_digest(stream, lambda: digest)  # All files go into the one hash.
    return digest.hexdigest()
