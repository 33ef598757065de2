"""Turns the names that profilers use into the catalogue's. The entries are in aliases.toml.

One operator has many names: `aten::mkldnn_convolution` is a library's version of it, `ConvolutionBackward0` is its
autograd *node*, and `aten::convolution_backward` computes its gradient. `operator_of`, `forward_of` and `backward_of`
lead from each of these three kinds to the operator.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from benchmark.base.errors import UsageError

ENGINE_PREFIX = "autograd::engine::evaluate_function: "
CPP_NODE = "torch::autograd::CppNode<"
MXNET_BACKWARD = "_backward_"

_MODULES = ("linalg_", "special_", "fft_")
_OWN = re.compile(r"opperf(?:::|\.)(\w+)")
_ATEN = re.compile(r"aten(?:::|\.)(\w+)")
_ATEN_BACKWARD = re.compile(r"(?:aten::)?(\w+?)_backward(?:_data|_input|_weights?|_bias|_overrideable|_impl)?")
_NODE = re.compile(r"(\w+?)Backward(?:(?:AutogradNestedTensor)?(\d+)(_copy)?)?")
_CPP_NODE = re.compile(rf"{CPP_NODE}(?:[^<]*[: ])?(\w+)(?:<.*)?>")
_LIBRARY_NODE = re.compile(r"GeneratedBackwardFor_(\w+)_[^_]+")
_LIBRARIES = "cudnn|miopen|mkldnn|mps|thnn"
_OF_A_LIBRARY = re.compile(rf"(?:_?(?:{_LIBRARIES})|_slow)_(\w+?)(?:_forward)?")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])")


@functools.cache
def _data() -> dict[str, Any]:
    """Return the contents of aliases.toml."""
    import tomllib

    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


@functools.cache
def entries(section: str) -> dict[str, list[str]]:
    """Return one section of aliases.toml, with each value split into its names."""
    return {key: words.split() for key, words in _data()[section].items()}


@functools.cache
def _inverse(*sections: str) -> dict[str, str]:
    """Return, for each name that these sections list, the operator that it is listed under."""
    return {name: op for section in sections for op, names in entries(section).items() for name in names}


@functools.cache
def public_names() -> frozenset[str]:
    """Return the names of torch's public operators, as aliases.toml lists them."""
    return frozenset(_data()["public"].split())


@functools.cache
def _operators() -> frozenset[str]:
    """Return every operator that aliases.toml knows, whether public or only a part of another."""
    return public_names().union(entries("aten"), *entries("parts").values())


def words_of(name: str) -> list[str]:
    """Return the lower-case words of a name in snake case or camel case."""
    return [word for word in _WORD_START.sub("_", name).lower().split("_") if word]


def _squeezed(name: str) -> str:
    """Return a name in lower case without separators, so that `MaxPool2D` and `max_pool2d` are equal."""
    return re.sub(r"[_.]", "", name).lower()


@functools.cache
def _by_node_stem() -> dict[str, str]:
    """Return the operator for each squeezed stem of a node's name, which is what precedes `Backward`."""
    stems = {_squeezed(op): op for op in sorted(public_names(), reverse=True)}
    for name, op in _inverse("synonyms", "aten").items():
        stems[_squeezed(name)] = stems[_squeezed(name.removesuffix("_forward"))] = op
    return stems | {_squeezed(stem): op for stem, op in _inverse("nodes").items()}


def _from_aten(name: str) -> str:
    """Return the catalogue's name for an aten operator, given without its namespace."""
    known = _inverse("synonyms", "aten")
    if name in known:
        return known[name]
    if name.endswith("_") and not name.endswith("__"):
        return _from_aten(name[:-1]) + "_"
    # What a library calls its own version of an operator, in whichever release: `thnn_conv2d_forward`, `_mps_linear`.
    if match := _OF_A_LIBRARY.fullmatch(name):
        op = known.get(match[1]) or known.get(f"_{match[1]}") or match[1]
        if op in _operators():
            return op
    return name.replace("_", ".", 1) if name.startswith(_MODULES) else name


@functools.lru_cache(maxsize=8192)
def operator_of(name: str) -> str:
    """Return the catalogue's name for an event, an aten operator, a public function or one of MXNet's operators."""
    name = name.removeprefix("torch.ops.")
    if match := _ATEN.match(name):
        return _from_aten(match[1])
    if match := _OWN.match(name):
        return match[1]
    if "::" in name:
        return re.sub(r"^(\w+::\w+)\.\w+$", r"\1", name)
    name = name.removeprefix("torch.").removeprefix("nn.functional.")
    if name in public_names():
        return name
    return _inverse("mxnet").get(name) or _from_aten(name.removeprefix("Tensor."))


def is_known(name: str) -> bool:
    """Return whether a name with no namespace is one of torch's operators, as profilers wrote them before torch 1.6."""
    op = _from_aten(name)
    return op in _operators() or op.removesuffix("_") in _operators()


def is_node(name: str) -> bool:
    """Return whether the name has the form of an autograd node's."""
    return name.startswith("torch::autograd::") or _NODE.fullmatch(name.rpartition("::")[2]) is not None


def owners_of(op: str, present: Collection[str]) -> list[str]:
    """Return the operators among `present` that `op` is usually a part of."""
    return [owner for owner in entries("parts").get(op, ()) if owner in present]


def owner_of(op: str, present: Collection[str]) -> str | None:
    """Return the operator among `present` that `op` is usually a part of, or None unless there is just one."""
    owners = owners_of(op, present)
    return owners[0] if len(owners) == 1 else None


def forward_of(node: str, present: Collection[str] = ()) -> str:
    """Return the operator that a backward node belongs to, by name alone. `present` are those that ran forward."""
    node = node.removeprefix(ENGINE_PREFIX)
    if match := _CPP_NODE.fullmatch(node):
        return match[1]
    if node == "torch::autograd::CopyBackwards":
        return "copy_" if "copy_" in present or "to" not in present else "to"
    match = _NODE.fullmatch(node.rpartition("::")[2])
    if match is None:
        return node.removeprefix("torch::autograd::")
    stem = match[1] + ("Copy" if match[3] else "")
    if stem in present:
        return stem
    if library := _LIBRARY_NODE.fullmatch(stem):
        matching = (op for op in sorted(present) if op.replace("::", "_") == library[1])
        return next(matching, operator_of(library[1].replace("_", "::", 1)))
    op = _by_node_stem().get(_squeezed(stem)) or _by_node_stem().get(re.sub(f"^(?:{_LIBRARIES})", "", _squeezed(stem)))
    if op is None:
        # torch numbers its own nodes; an autograd Function's has no number, and keeps the Function's name.
        op = _from_aten(_WORD_START.sub("_", stem).lower()) if match[2] else stem
    return _stand_in_among(op, present)


def is_lesser_part(node: str, present: Collection[str]) -> bool:
    """Return whether `forward_of` gives the node to an operator whose backward call another node stands for."""
    own = forward_of(node)
    return own in entries("events")["lesser_parts"] and forward_of(node, present) != own


def _stand_in_among(op: str, present: Collection[str]) -> str:
    """Return the operator of `present` that stands for `op`: itself, its in-place form, or what it is a part of."""
    if op in present:
        return op
    if f"{op}_" in present:
        return f"{op}_"
    return owner_of(op, present) or op.removeprefix("native_")


def backward_of(name: str, present: Collection[str] = ()) -> str | None:
    """Return the operator whose gradient an aten operator such as `aten::tanh_backward` computes, or else None."""
    match = _ATEN_BACKWARD.fullmatch(name)
    if match is None:
        return None
    op = _inverse("backward").get(match[1]) or _from_aten(match[1])
    return _stand_in_among(op, present)


def mxnet_operator(name: str, backward: bool) -> str:
    """Return the catalogue's name for an MXNet operator. `_backward_mul_scalar` is the backward of `_mul_scalar`."""
    if backward and f"_{name}" in _inverse("mxnet"):
        name = f"_{name}"
    return _inverse("mxnet").get(name) or _inverse("synonyms").get(name, name)


def user_aliases(alias: Mapping[str, str] | Iterable[str] | str | None) -> dict[str, str]:
    """Return the user's own entries, from a mapping or from `NAME=OP` texts."""
    if isinstance(alias, Mapping):
        alias = [f"{name}={op}" for name, op in alias.items()]
    elif isinstance(alias, str):
        alias = [alias]
    ops_by_name = {}
    for text in alias or ():
        name, _, op = (part.strip() for part in text.rpartition("="))
        if not name or not op:
            raise UsageError(f"--alias takes NAME=OP, such as mylib::fast_gelu=gelu, not {text!r}")
        ops_by_name[name] = op
    return ops_by_name
