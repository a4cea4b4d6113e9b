"""Folders that plain transformers or peft can load."""

import copy
import json
import os
import shutil
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

from lit_rl.errors import UsageError, require
from lit_rl.models.adapters import BASE_FOLDER, CHANGES_BASE, initialisation, is_adapted
from lit_rl.models.deferred import Deferred, defer, unread_state
from lit_rl.models.load import load_model, load_whole, resolve_dtype
from lit_rl.models.network import Network
from lit_rl.models.precision import kept_in_fp32
from lit_rl.models.quantize import is_quantised, packed_weight
from lit_rl.models.scorer import Scorer, agree_on_padding
from lit_rl.models.sharing import sharing_copy
from lit_rl.models.towers import sees
from lit_rl.runs.card import model_card
from lit_rl.runs.folder import writing
from lit_rl.runs.lineage import carry_base, export_around, hub_ancestor, parent_of
from lit_rl.runs.manifest import MANIFEST_FILE, describe, plain, read_manifest
from lit_rl.runs.module import Module, trusts_code
from lit_rl.runs.spool import move_to_file
from lit_rl.runs.stored_reference import PREFIX, export_reference
from lit_rl.runs.stored_start import generates
from lit_rl.text.served import with_defaults

HEADS_FILE = "heads.safetensors"
_TOKENS = ("bos", "eos", "pad", "decoder_start", "forced_bos")
_PROCESSORS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def token_config(model: Any) -> Any:
    """The model's special tokens without its stored decoding settings, which training never used."""
    stored = getattr(model, "generation_config", None)
    names = [f"{token}_token_id" for token in _TOKENS]
    return stored and GenerationConfig(**{name: getattr(stored, name, None) for name in names})


def head_state(module: Module) -> dict[str, Tensor]:
    """Every tensor that is not part of the transformers model or its reference."""
    others = (f"{module.network_argument}.", PREFIX)
    return {key: value for key, value in unread_state(module).items() if not key.startswith(others)}


def export(module: Module, folder: str | os.PathLike, merge: bool, dtype: str | torch.dtype | None) -> None:
    """Write the export beside its destination first, so that a failure leaves an earlier one whole."""
    folder = Path(folder).expanduser().resolve()
    require(not folder.is_file(), f"{folder} is a file. Export to a folder.")
    network = module.network
    with writing(folder), tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}-") as temporary:
        # Scratch files must lie outside it: on NFS, one that is mapped keeps a name, and cannot be moved or removed.
        staging, near = Path(temporary), folder.parent
        adapter = is_adapted(network.model) and not merge
        tokens = token_config(network.core)
        if generates(module):
            stops = module.codec.stop_ids  # The tokenizer may have an EOS that the model has only now learnt.
            tokens.eos_token_id = stops[0] if len(stops) == 1 else stops or None
            tokens.save_pretrained(staging)
        if adapter:
            _save_adapter(network, staging, folder, tokens, portable=True)
        else:
            model = _merged(module, near) if is_adapted(network.model) else network.model
            _save_model(_with_other_parts(model, module, staging), staging, dtype, tokens, near)
        framing = (module.codec if generates(module) else cast(Scorer, network).reading).framing
        with_defaults(module.tokenizer, framing).save_pretrained(staging)
        if network.processing:
            network.processing.save(staging)
        heads = {key: value.detach().cpu().clone().contiguous() for key, value in head_state(module).items()}
        if heads:
            save_file(heads, staging / HEADS_FILE)
        manifest = describe(module) | {"adapter": adapter, "base_model": hub_ancestor(parent_of(network))}
        export_reference(module, manifest, staging, folder)
        card = model_card(module, manifest, carries_base=(staging / BASE_FOLDER).is_dir())
        (staging / "README.md").write_text(card, encoding="utf-8")
        manifest["files"] = sorted(entry.name for entry in staging.iterdir())
        (staging / MANIFEST_FILE).write_text(json.dumps(plain(manifest), indent=2), encoding="utf-8")
        _move_into(staging, folder)


def _move_into(staging: Path, folder: Path) -> None:
    """Replace the files of an earlier export, and no others."""
    folder.mkdir(exist_ok=True)
    earlier = set()
    if manifest := read_manifest(str(folder)):
        earlier = {MANIFEST_FILE, *manifest["files"]}
    ours = {*os.listdir(staging), "config.json", "adapter_config.json"}
    clashes = sorted(set(os.listdir(folder)) & ours - earlier)
    require(not clashes, f"{folder} already holds {', '.join(clashes[:3])}. Export to a new folder.")
    for entry in folder.iterdir():
        if entry.name in earlier - {MANIFEST_FILE}:
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    (staging / MANIFEST_FILE).replace(folder / MANIFEST_FILE)  # First, so that a half-moved export is known.
    for entry in list(staging.iterdir()):
        entry.replace(folder / entry.name)


def _save_model(model: Any, folder: Path, dtype: str | torch.dtype | None, tokens: Any, near: Path) -> None:
    model, dtype = sharing_copy(model), resolve_dtype(dtype)
    kept = kept_in_fp32(model, dtype)
    floats = [(name, x) for name, x in (*model.named_parameters(), *model.named_buffers()) if x.is_floating_point()]
    wanted = {x: torch.float32 if name in kept else dtype for name, x in floats}
    move_to_file({x: kind for x, kind in wanted.items() if x.dtype != kind or isinstance(x, Deferred)}, near)
    if model.can_generate():
        model.generation_config = tokens
    model.save_pretrained(folder)


def _with_other_parts(model: Any, module: Module, folder: Path) -> Any:
    """A model that also sees, whole again. Only its language model may have been loaded and trained."""
    name = module.network.whole
    if name is None:
        return model
    for file in _PROCESSORS:
        with suppress(OSError):  # Each family has only some of them.
            shutil.copyfile(cached_file(name, file) or "", folder / file)
    if sees(model.config):
        return model
    try:
        whole = load_whole(name, trusts_code(module))
    except (OSError, ValueError) as error:
        raise UsageError(
            f"The export needs the vision part of {name}, which cannot be read: {error}. Put that model back, and "
            "export again. Nothing that was trained has been changed."
        ) from error
    model = sharing_copy(model)
    for part in ("get_decoder", "get_output_embeddings"):
        getattr(whole, part)().load_state_dict(unread_state(getattr(model, part)()), assign=True)
    for config in (whole.config, whole.config.get_text_config(decoder=True)):
        config.tie_word_embeddings = model.config.tie_word_embeddings
    return whole


def _save_adapter(
    network: Network, staging: Path, destination: Path, tokens: Any = None, portable: bool = False
) -> None:
    """A `portable` one takes its base along if that is a local export, which no other machine has."""
    model, config = network.model, network.adapter_config
    base, before = config.base_model_name_or_path, dict(vars(config))
    try:
        if network.source is None:
            _save_model(sharing_copy(model).unload(), staging / BASE_FOLDER, None, tokens, destination.parent)
            config.base_model_name_or_path = str(destination / BASE_FOLDER)
            if initialisation(model).startswith(CHANGES_BASE):  # That base has been changed already.
                config.init_lora_weights = True
        elif base and portable:
            require(
                Path(base).resolve() != destination,
                f"{destination} is this adapter's base model. Export to another folder.",
            )
            if export_around(Path(base)):
                carry_base(network, Path(base), staging / BASE_FOLDER)
                config.base_model_name_or_path = str(destination / BASE_FOLDER)
        adapted = any("lora_" in name for name, _ in model.get_input_embeddings().named_parameters())
        state = {name: x if isinstance(x, Deferred) else x.detach() for name, x in unread_state(model).items()}
        model.save_pretrained(staging, state_dict=state, save_embedding_layers=adapted or network.new_embeddings)
    finally:
        vars(config).update(before)


def _merged(module: Module, near: Path) -> Any:
    """The adapter folded into fp32 weights. A 4-bit base is dequantised, since that is what it was fit to."""
    network = module.network
    if network.source is None:
        merged = copy.deepcopy(network.model).float()
    else:
        with tempfile.TemporaryDirectory() as folder:
            _save_adapter(network, Path(folder), Path(folder))
            classifier = None if network.core.can_generate() else {"num_labels": 1}
            trusted = trusts_code(module)
            merged = load_model(folder, classifier=classifier, trust_remote_code=trusted).model
        if classifier:
            agree_on_padding(merged, module.tokenizer)
    for name, layer in network.model.named_modules():
        if is_quantised(layer) and not is_quantised(target := merged.get_submodule(name)):
            defer(target.weight, partial(_dequantised, layer, isinstance(target, Conv1D)))
    head, embeddings = merged.get_output_embeddings(), merged.get_input_embeddings()
    if head is not None and any(hasattr(layer, "base_layer") for layer in (head, embeddings)):
        # An adapter on one side of a tied pair must not leak into the other.
        head = getattr(head, "base_layer", head)
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        merged.config.tie_word_embeddings = False
    # peft merges in place, and so in this file.
    move_to_file({p: p.dtype for p in merged.parameters() if p.is_floating_point() and p.is_cpu}, near)
    return merged.merge_and_unload()


def _dequantised(layer: Any, transposed: bool) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    weight = dequantize_4bit(*packed_weight(layer)).cpu()
    return weight.T.contiguous() if transposed else weight
