"""All that a reward's scores depend on, for the few kinds of reward where that can be known.

Code may depend on anything that it can reach: another module, a file, a server. So this lists what is understood,
and anything else makes the reward `Opaque`.
"""

import dis
import inspect
import re
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
import transformers
import xxhash

from lit_rl import rewards
from lit_rl.datamodules.serving.json_values import Opaque, pack
from lit_rl.models.scorer import Scorer
from lit_rl.rewards.base import Patience

_PURE_MODULES = ("collections", "difflib", "fractions", "itertools", "json", "math", "re", "statistics", "string")
_PURE_BUILTINS = re.compile(
    "abs|all|any|bool|dict|divmod|enumerate|filter|float|frozenset|int|isinstance|iter|len|list|map|max|min|next|"
    r"ord|pow|print|range|repr|reversed|round|set|sorted|str|sum|super|tuple|zip|\w*(Error|Exception)"
)


def identity(reward: Any) -> Any:
    return _own_code(), torch.__version__, transformers.__version__, _describe(reward, frozenset())


@cache
def _own_code() -> str:
    package = Path(rewards.__file__).parent.parent
    files = sorted(path for folder in ("rewards", "models") for path in (package / folder).glob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in files))


def _describe(value: Any, within: frozenset[int]) -> Any:
    if id(value) in within:
        return getattr(value, "__qualname__", "itself")
    describe, kind = partial(_describe, within=within | {id(value)}), type(value)
    if kind in (list, tuple, dict, Patience):
        return kind.__name__, [describe(item) for item in (value.items() if kind is dict else value)]
    if kind in (set, frozenset):
        return sorted(repr(describe(item)) for item in value)
    if kind is re.Pattern:
        return value.pattern, value.flags
    if kind is partial:
        return describe((value.func, value.args, value.keywords))
    if kind in (staticmethod, classmethod, property):
        return kind.__name__, describe(value.fget if kind is property else value.__func__)
    if kind is CodeType:
        arguments = value.co_varnames, value.co_argcount, value.co_kwonlyargcount, value.co_flags
        return value.co_code, value.co_exceptiontable, value.co_names, arguments, describe(value.co_consts)
    if kind is Scorer:
        return _model_digest(value.core), repr(value.reading), tokenizer_digest(value.tokenizer)
    if isinstance(value, rewards.Reward):
        return describe([vars(value), *map(_members, kind.__mro__[:-1])])
    if kind is ModuleType and value.__name__ in _PURE_MODULES:
        return value.__name__
    if (inspect.isroutine(value) or inspect.isclass(value)) and getattr(value, "__module__", None) in _PURE_MODULES:
        return value.__module__, value.__qualname__, describe(getattr(value, "__self__", None))
    if kind is FunctionType:
        return describe([value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), _reached(value)])
    return pack(value)


def _members(cls: type) -> dict[str, Any]:
    """A class's attributes and methods. `_own_code` stands for the methods of this package's classes."""
    ours = cls.__module__.startswith("lit_rl.")
    return {
        name: name if ours and isinstance(member, FunctionType | property) else member
        for name, member in vars(cls).items()
        if name not in ("__dict__", "__weakref__", "__annotations__", "__init__")
    }


def _reached(function: FunctionType) -> dict[str, Any]:
    """The values that a function takes from outside itself."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    try:
        reached = {name: cell.cell_contents for name, cell in cells if name != "__class__"}
    except ValueError:
        raise Opaque("a variable that has no value yet") from None
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        for step in dis.get_instructions(code):
            is_global = step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
            if is_global and step.argval in function.__globals__:
                reached[f"global {step.argval}"] = function.__globals__[step.argval]
            elif step.opname == "IMPORT_NAME" or (is_global and not _PURE_BUILTINS.fullmatch(step.argval)):
                raise Opaque(step.argval)
    return reached


def _model_digest(model: Any) -> str:
    """Of the config and the weights as they are now, whatever files they came from."""
    if not all(type(part).__module__.startswith(("torch.", "transformers.", "lit_rl.")) for part in model.modules()):
        raise Opaque("a model with code or adapters of its own")
    digest = xxhash.xxh3_128(model.config.to_json_string(use_diff=False).encode())
    for name, tensor in model.state_dict().items():
        digest.update(f"{name} {tensor.dtype}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


def tokenizer_digest(tokenizer: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    content = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
    described = type(tokenizer).__name__, content, tokenizer.chat_template, tokenizer.special_tokens_map
    return xxhash.xxh3_128_hexdigest(repr(described).encode())
