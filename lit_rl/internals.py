"""Every use of another library's private names, and every difference between the versions that setup.cfg allows.

tests/test_internals.py fails when one of these names changes. Each is also covered in one of two ways. setup.cfg caps
Lightning at the minor version that was tested. The names of PyTorch and transformers have fallbacks: an attribute
that is only set does no harm once nothing reads it, and the others say below what happens without them.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

# PyTorch


def onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias` by oneDNN, on ordinary tensors. Without that operator, by the usual kernel."""
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return nn.functional.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@contextmanager
def emptied(lists: Iterable[nn.ModuleList]) -> Iterator[None]:
    """These lists hold no modules, for a while. If this fails, the model's trial finds that, and runs the layers."""
    contents = {modules: modules._modules for modules in lists}
    try:
        for modules in contents:
            modules._modules = {}
        yield
    finally:
        for modules, content in contents.items():
            modules._modules = content


def leave_unscaling_to_the_scaler(optimizer: Any) -> None:
    """In mixed precision, even bf16, Lightning refuses to clip for an optimiser that offers to unscale gradients."""
    optimizer._step_supports_amp_scaling = False


# transformers


def attention_of(config: Any) -> str:
    """If this name goes, the trials of packing and of the fixed cache fail, and the model does without them."""
    return getattr(config, "_attn_implementation", "unknown")


@contextmanager
def using_attention(config: Any, name: str) -> Iterator[None]:
    before, config._attn_implementation = attention_of(config), {"": name}
    try:
        yield
    finally:
        config._attn_implementation = {"": before}


CONVOLUTION, DELTA_RULE = "causal_conv1d_forward", "torch_chunk_gated_delta_rule"


def diverted(file: str, name: str, keyword: str, method: Callable[..., Any]) -> bool:
    """Whether a family's file has this function. From now on a call of it that has the `keyword` goes to `method`.

    That gets the keyword's value, the function and the other arguments. No other call changes. If these names go, the
    trial of packing fails for hybrid models, and they do without it.
    """
    names = vars(sys.modules[file]) if file in sys.modules else {}
    if (usual := names.get(name)) is None or hasattr(usual, keyword):
        return usual is not None

    @wraps(usual, updated=())
    def either(*args: Any, **kwargs: Any) -> Any:
        given = kwargs.pop(keyword, None)
        return usual(*args, **kwargs) if given is None else method(given, usual, *args, **kwargs)

    vars(either)[keyword], names[name] = True, either
    return True


def has_recurrent_state(cache_layer: Any) -> bool:
    """Whether a hybrid's layer keeps more than a convolution's last inputs. Without this name it is taken to."""
    states = getattr(cache_layer, "recurrent_states", True)
    return any(state is not None for state in states.values()) if isinstance(states, dict) else states is not None


def fp32_patterns(model: Any, dtype: torch.dtype) -> list[str]:
    """Patterns for the names of the weights that transformers leaves in fp32 when it loads the model as `dtype`.

    Without this method, every frozen matrix takes `dtype`.
    """
    return list(model._get_dtype_plan(dtype)) if hasattr(model, "_get_dtype_plan") else []


def forget_conversions(model: Any) -> None:
    """Saving undoes what loading did to the weights, and would so quantise a dequantised model again."""
    model._weight_conversions = None


@contextmanager
def intercepting_reads(read: Callable[[Tensor, torch.dtype | None], Tensor]) -> Iterator[None]:
    """`from_pretrained` gives each mapped weight to `read`, with the type that it would have cast it to.

    Without this function of transformers, weights are cast as they are loaded, which only takes more memory.
    """
    from transformers import core_model_loading

    loader: Any = core_model_loading
    usual = getattr(loader, "_materialize_copy", None)

    def ours(tensor: Any, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
        return read(tensor[...], dtype) if str(device or "cpu") == "cpu" else tensor[...].to(device, dtype)

    loader._materialize_copy = ours
    try:
        yield
    finally:
        loader._materialize_copy = usual


def sanitises_chats(tokenizer: Any) -> bool:
    """Whether its inference keeps control tokens in messages as text. transformers 5.17 has no such setting."""
    return getattr(tokenizer, "sanitize_control_tokens", False)


def under_both_names(message: dict[str, Any], reasoning: str) -> dict[str, Any]:
    """Templates read a message's reasoning from either key. transformers 5.27 fills in the other, and 5.17 does not."""
    return message | dict.fromkeys(("reasoning_content", "thinking"), reasoning) if reasoning else message


# peft


def peft_config(settings: dict[str, Any]) -> Any:
    """A checkpoint from a newer peft names options that this one lacks. Those that it left unset do no harm."""
    import peft

    known = {field.name for field in fields(peft.PEFT_TYPE_TO_CONFIG_MAPPING[settings["peft_type"]])}
    return peft.get_peft_config({name: value for name, value in settings.items() if name in known or value is not None})


# Lightning


def has_trainer(module: Any) -> bool:
    return module._trainer is not None


def set_hyperparameters(module: Any, settings: dict[str, Any]) -> None:
    """`save_hyperparameters` would also take the arguments of a subclass, which may not load again."""
    module._set_hparams(settings)
    module._hparams_initial = dict(settings)


def current_hook(module: Any) -> str:
    return str(module._current_fx_name)


def forget_metric(module: Any, name: str) -> None:
    """Drop a value that the current hook logged earlier, which Lightning would go on showing."""
    module.trainer._results.pop(f"{current_hook(module)}.{name}", None)
    module.trainer.callback_metrics.pop(name, None)


def whole_checkpoint(trainer: Any) -> dict[str, Any]:
    """What `Trainer.save_checkpoint` would write, with the optimiser."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def set_root_dir(trainer: Any, path: str) -> None:
    trainer._default_root_dir = path


def set_logged_step(checkpoint: dict[str, Any], step: int) -> None:
    """The count by which a resumed Trainer decides when to log."""
    checkpoint["loops"]["fit_loop"]["epoch_loop.state_dict"]["_batches_that_stepped"] = step


def use_data_parallelism_alone(strategy: Any) -> None:
    """Left to itself, `ModelParallelStrategy` would make the devices of each node a tensor-parallel group."""
    strategy._data_parallel_size, strategy._tensor_parallel_size = strategy.num_nodes * strategy.num_processes, 1


def forget_optimizers(strategy: Any) -> None:
    strategy._reset_optimizers_and_schedulers()


class FindsLastCheckpoint:
    """For a `ModelCheckpoint`: it tells the Trainer which file `ckpt_path="last"` means."""

    def last_checkpoints(self, trainer: Any) -> set[str]:
        raise NotImplementedError

    def _find_last_checkpoints(self, trainer: Any) -> set[str]:
        return self.last_checkpoints(trainer)


def wandb_options(logger: Any) -> tuple[dict[str, Any], bool]:
    """The arguments that a `WandbLogger` will start its run with, to be changed in place, and whether it is offline."""
    return logger._wandb_init, logger._offline


# datasets


def keeps_its_order(stream: Any) -> bool:
    """Whether this is a stream of `datasets` that nobody has shuffled, whose shards `set_epoch` would still reorder.

    Without these names, every stream counts as shuffled.
    """
    steps = [stream._ex_iterable] if hasattr(stream, "_ex_iterable") else []
    for step in steps:
        steps += [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])
    return bool(steps) and all(getattr(step, "generator", None) is None for step in steps)
