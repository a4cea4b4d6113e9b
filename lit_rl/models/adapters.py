"""LoRA through peft: putting a new adapter on a model, and opening a saved one."""

import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import find_adapter_config_file

from lit_rl.errors import UsageError, require
from lit_rl.internals import peft_config
from lit_rl.models.quantize import import_bitsandbytes
from lit_rl.models.towers import tower_parts

# An exported adapter keeps its base model in this subfolder when the base has no name of its own.
BASE_FOLDER = "base"
# Values of `init_lora_weights` that move a part of each base weight into the adapter, again at every load.
CHANGES_BASE = ("pissa", "olora", "loftq", "corda", "astra", "lora_ga")
# These may read the weights of `out_proj` and `dt_proj` without calling them, so peft refuses an adapter there.
MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


def is_adapted(model: Any) -> bool:
    return hasattr(model, "get_base_model")


def initialisation(model: Any) -> str:
    return str(getattr(model.active_peft_config, "init_lora_weights", "")).lower() if is_adapted(model) else ""


def with_lora(model: Any, lora: Any, untrained: Sequence[str], with_vision: bool = False) -> Any:
    """The model with a new adapter, or with its own if that is the one asked for."""
    import_bitsandbytes()
    import peft

    require(
        isinstance(lora, dict) or hasattr(lora, "to_dict"),
        f"`lora` takes the arguments of peft's LoraConfig, such as {{'r': 16}}, not {lora!r}. Use {{}} for its "
        "defaults, or leave it out to train every weight.",
    )
    if is_adapted(model):
        asked = lora if isinstance(lora, dict) else lora.to_dict()
        for key in ("r", "lora_alpha"):
            current = getattr(model.active_peft_config, key)
            require(
                asked.get(key, current) == current,
                f"The model already has an adapter with {key}={current}, but `lora` has {asked.get(key)}. "
                "Leave `lora` out to go on training that adapter, or export it with merge=True first.",
            )
        return model

    scores = type(model).__name__.endswith("Classification")
    task = "SEQ_CLS" if scores else "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    try:
        settings = dict(lora) if isinstance(lora, dict) else lora.to_dict()
        if isinstance(lora, dict) and "target_modules" not in lora:
            settings |= _default_targets(model, lora.get("exclude_modules"), with_vision)
        elif not with_vision:
            settings |= _outside_vision(model, settings)
        config = peft_config({"peft_type": "LORA", **settings, "task_type": task})
        # Freshly initialised layers must train and be saved, or the adapter would rest on random weights.
        fresh = {key.split(".")[key.startswith(model.base_model_prefix + ".")] for key in untrained}
        config.modules_to_save = sorted({*(config.modules_to_save or ()), *fresh}) or None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it rightly for each layer.
            return peft.get_peft_model(model, config)
    except UsageError:
        raise
    except (TypeError, ValueError) as error:
        linear = (name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D))
        layers = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linear))
        hint = f" This model's linear layers are {layers}." if "Target module" in str(error) else ""
        raise UsageError(f"`lora` takes the arguments of peft's LoraConfig, and these failed: {error}{hint}") from error


def _default_targets(model: Any, excluded: str | Sequence[str] | None, with_vision: bool) -> dict[str, Any]:
    """Every linear layer of the language model, and perhaps the vision part, that can take an adapter. No router."""
    names = {layer: name for name, layer in model.named_modules()}
    patterns = []
    if not model.config.is_encoder_decoder and model.config.get_text_config(decoder=True) is not model.config:
        patterns += [rf"(?!{re.escape(inside)}\.).*"] if (inside := names[model.get_decoder()]) else []
    patterns = [] if with_vision else patterns
    endings = {"out_proj", "dt_proj"} if model.config.model_type in MAMBAS else set()
    targets = _outside_routing(model) or "all-linear"
    if not patterns and not endings:
        return {"target_modules": targets}
    return {"target_modules": targets, "exclude_modules": _any_of(patterns, endings, excluded)}


def _outside_vision(model: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """A name such as "q_proj" means the language model's layers alone, while the vision part is frozen."""
    if not (parts := tower_parts(model)):
        return {}
    pattern = rf"({'|'.join(map(re.escape, parts))})(\..*)?"
    targets, names = settings.get("target_modules"), [name for name, _ in model.named_modules()]
    for asked in (*(() if isinstance(targets, str) else targets or ()), *(settings.get("modules_to_save") or ())):
        found = [name for name in names if f".{name}".endswith(f".{asked}")]
        require(
            not found or not all(re.fullmatch(pattern, name) for name in found),
            f"`lora` names {asked!r}, which lies in the vision part, and that is frozen. Set vision='trained'.",
        )
    excluded = settings.get("exclude_modules")
    return {} if pattern in (excluded or "") else {"exclude_modules": _any_of([pattern], set(), excluded)}


def _any_of(patterns: list[str], endings: set[str], excluded: str | Sequence[str] | None) -> str:
    if isinstance(excluded, str):
        patterns.append(excluded)
    else:
        endings.update(excluded or ())
    patterns += [rf"(.*\.)?{re.escape(ending)}" for ending in sorted(endings)]
    return "|".join(patterns)


def _outside_routing(model: Any) -> list[str] | None:
    """In a mixture of experts, the linear layers that choose no expert. In any other model, None.

    peft takes "all-linear", and even a bare "down_proj", to mean the router and the stacked experts too. A server
    cannot load those as it does other adapters. So each layer is named together with its parent.
    """
    layers = dict(model.named_modules())
    routers = [name for name, layer in layers.items() if re.search("Router|Gating", type(layer).__name__)]
    for name in layers:
        parent, _, last = name.rpartition(".")
        routers += [name] if last.endswith(("gate", "router")) and f"{parent}.experts" in layers else []
    if not routers:
        return None
    routing, head = tuple(f"{name}." for name in routers), model.get_output_embeddings()
    linear = [name for name, layer in layers.items() if isinstance(layer, nn.Linear | Conv1D) and layer is not head]
    paths = [name.split(".") for name in linear if "." in name and not f"{name}.".startswith(routing)]
    return sorted({".".join(path[-1:] if path[-2].isdigit() else path[-2:]) for path in paths})


def cover_experts_as_saved(model: Any, saved: Iterable[str]) -> None:
    """In earlier checkpoints the default adapter also covers routers and stacked experts. Widen this one to match."""
    config = model.active_peft_config if is_adapted(model) else None
    if config is None or getattr(config, "target_parameters", True) or not any(".experts.lora_" in k for k in saved):
        return
    trains = any(parameter.requires_grad for parameter in model.parameters())
    config.target_modules = "all-linear"
    model.base_model.unload()
    model.base_model.peft_config = {model.active_adapter: config}
    model.base_model.inject_adapter(model.get_base_model(), model.active_adapter)
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            parameter.data, parameter.requires_grad = parameter.data.float(), trains
    model.eval()


def adapter_base(name: str) -> str | None:
    """The name of the model that the adapter `name` belongs on, or None if it is not an adapter."""
    if find_adapter_config_file(name) is None:
        return None
    if (Path(name) / BASE_FOLDER / "config.json").exists():
        return str(Path(name) / BASE_FOLDER)
    from peft import PeftConfig

    base = PeftConfig.from_pretrained(name).base_model_name_or_path
    require(base, f"The adapter {name!r} names no base model. Load it with peft, and pass the object.")
    if not Path(name).is_dir() and Path(base).is_absolute() and Path(base).name == BASE_FOLDER:  # an uploaded export
        return str(Path(snapshot_download(name, allow_patterns=f"{BASE_FOLDER}/*"), BASE_FOLDER))
    return base


class SavedAdapter:
    """An adapter's files, whose weights tell how its base model was changed before it was trained."""

    def __init__(self, name: str, base: str) -> None:
        import_bitsandbytes()
        from peft import load_peft_weights

        self.name, self.base = name, base
        self.weights: dict[str, Tensor] = load_peft_weights(name, device="cpu")

    @property
    def on_whole_model(self) -> bool:
        """Whether it was trained on a model with its vision part, where the language model has another path."""
        return any(".language_model." in key or ".visual." in key for key in self.weights)

    def labels(self) -> int:
        """A classifier's adapter holds its own head, whose size the base model's config does not know."""
        endings = ("score.weight", "classifier.weight", "out_proj.weight")
        heads = [weight for key, weight in self.weights.items() if key.endswith(endings)]
        require(
            heads,
            f"The adapter {self.name!r} has no classification head. To train one, merge the adapter with "
            "`lit-rl export --merge`, and give the result to RewardModel.",
        )
        return min(map(len, heads))

    def embeddings(self, model: Any) -> list[Tensor]:
        """The tables with a row for each token that it holds whole."""
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        paths = [f"base_model.model.{name}" for name, layer in model.named_modules() if layer in ends]
        keys = {f"{path}{inner}.weight" for path in paths for inner in ("", ".base_layer", ".token_adapter.base_layer")}
        return [self.weights[key] for key in keys & self.weights.keys()]

    def put_on(self, model: Any) -> Any:
        from peft import PeftModel

        size = max(map(len, self.embeddings(model)), default=None)
        if size not in (None, len(model.get_input_embeddings().weight)):
            # Tokens were added. Where the adapter holds one table of two, the other must be the same at every load.
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                model.resize_token_embeddings(size, mean_resizing=False)
        try:
            adapted = PeftModel.from_pretrained(model, self.name, is_trainable=True, torch_device="cpu")
        except RuntimeError as error:
            cause = " ".join(str(error).split()[:40])
            raise UsageError(
                f"The adapter {self.name!r} does not fit its base model {self.base!r}. If tokens were added, save it "
                f"with save_embedding_layers=True, or load it with peft and pass the object. ({cause})"
            ) from error
        adapted.active_peft_config.base_model_name_or_path = self.base
        return adapted
