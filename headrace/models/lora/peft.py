"""Reads an adapter that PEFT saved, by the names that Headrace has for a model's modules."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from headrace.models.checkpoint import PREFIXES
from headrace.models.lora.files import CONFIG, WEIGHTS, read_adapter_config
from headrace.models.lora.sites import Part
from headrace.protocol.errors import StartupError

_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
_FROZEN = re.compile(r".*(embed_tokens|lm_head)\.base_layer\.weight")  # PEFT saves the model's own copy
_EXPERT_MODULES = {
    "gate_up_proj": (("gate_proj", "w1"), ("up_proj", "w3")),
    "down_proj": (("down_proj", "w2"),),
}


class Update(NamedTuple):
    """What an adapter adds to a module's matrix is `b @ a`. Without experts, the first axis has one entry."""

    a: Tensor  # [experts, rank, inputs]
    b: Tensor  # [experts, outputs, rank], scaled


class _Saved(NamedTuple):
    name: str  # in the model that was trained
    a: Tensor
    b: Tensor


class PeftAdapter:
    def __init__(self, folder: Path) -> None:
        self._config = read_adapter_config(folder)
        self._saved = {_plain_name(each.name): each for each in _read_factors(folder / WEIGHTS)}
        self._unused = set(self._saved)

    def update(self, part: Part) -> Update | None:
        """Of the whole module that `part` is from."""
        name = _plain_name(part.module)
        if part.num_experts:
            return self._of_stacked_experts(name, part) or self._of_single_experts(name, part)
        return self._of_module(name, *part.shape)

    def check_all_used(self) -> None:
        """A module whose update is zero was never trained, as a vision tower is not on text."""
        if unused := sorted(self._saved[name].name for name in self._unused if self._saved[name].b.any()):
            raise StartupError(
                f"The adapter changes {unused[0]:.200}, which is no linear layer of the text decoder."
            )

    def _of_module(self, name: str, outputs: int, inputs: int) -> Update | None:
        if (saved := self._saved.get(name)) is None:
            return None
        if (shape := (len(saved.b), saved.a.shape[1])) != (outputs, inputs):
            raise StartupError(
                f"The adapter is for another model: its {saved.name} has shape {shape}, "
                f"and this model's has {(outputs, inputs)}."
            )
        self._unused.discard(name)
        scale = self._scale(len(saved.a), saved.name, f"{saved.name}.weight")  # a router is a parameter
        return Update(saved.a[None], saved.b[None].float() * scale)

    def _of_stacked_experts(self, name: str, part: Part) -> Update | None:
        """PEFT wraps the experts once for each of their parameters, so only a shape tells which it is."""
        experts, _, parameter = name.rpartition(".")
        for wrapper in (experts, f"{experts}.base_layer"):
            saved = self._saved.get(wrapper)
            if (
                saved
                and (len(saved.b), saved.a.shape[1]) == part.shape
                and not len(saved.a) % part.num_experts
            ):
                self._unused.discard(wrapper)
                a = saved.a.unflatten(0, (part.num_experts, -1))
                b = saved.b.unflatten(1, (-1, part.num_experts)).permute(2, 0, 1)
                trained = f"{saved.name.removesuffix('.base_layer')}.{parameter}"
                return Update(a, b.float() * self._scale(a.shape[1], trained))
        return None

    def _of_single_experts(self, name: str, part: Part) -> Update | None:
        """From transformers 4, where an expert is three modules. Gate and up then keep to their own ranks."""
        experts, _, parameter = name.rpartition(".")
        modules, (outputs, inputs) = _EXPERT_MODULES[parameter], part.shape
        size = outputs // len(modules)
        found = [
            (number, index * size, update)
            for number in range(part.num_experts)
            for index, spellings in enumerate(modules)
            for spelling in spellings
            if (update := self._of_module(f"{experts}.{number}.{spelling}", size, inputs))
        ]
        if not found:
            return None
        ranks = [0] * part.num_experts
        for number, _, update in found:
            ranks[number] += update.a.shape[1]
        a, b = torch.zeros(len(ranks), max(ranks), inputs), torch.zeros(len(ranks), outputs, max(ranks))
        for number, first_row, update in found:
            own = slice(ranks[number] - update.a.shape[1], ranks[number])
            a[number, own], b[number, first_row : first_row + size, own] = update.a[0], update.b[0]
            ranks[number] = own.start
        return Update(a, b)

    def _scale(self, rank: int, *names: str) -> float:
        try:
            alphas = (
                alpha
                for pattern, alpha in (self._config.get("alpha_pattern") or {}).items()
                if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in names)
            )
            alpha = float(next(alphas, self._config.get("lora_alpha", 8)))
        except (re.error, AttributeError, TypeError, ValueError) as error:
            raise StartupError(f"In {CONFIG}, lora_alpha or alpha_pattern is not valid: {error}") from None
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)


def _read_factors(file: Path) -> list[_Saved]:
    try:
        tensors = load_file(file)
    except (SafetensorError, OSError) as error:
        raise StartupError(f"The adapter's {WEIGHTS} cannot be read: {error}") from None
    by_module: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if found := _FACTOR.fullmatch(name):
            by_module.setdefault(found[1].removeprefix("base_model.model."), {})[found[2]] = tensor
        elif not _FROZEN.fullmatch(name):
            raise StartupError(
                f"The adapter has {name:.200}, which is no LoRA factor. "
                "Whole modules and biases are not supported: merge it into its model."
            )
    if not by_module:
        raise StartupError(f"The adapter's {WEIGHTS} has no LoRA factors.")
    return [_pair(name, factors) for name, factors in by_module.items()]


def _pair(name: str, factors: dict[str, Tensor]) -> _Saved:
    if len(factors) < 2:
        raise StartupError(f"The adapter has only one of the two factors of {name:.200}.")
    a, b = factors["A"], factors["B"]
    are_matrices = a.dim() == b.dim() == 2 and a.is_floating_point() and b.is_floating_point()
    if not (are_matrices and 0 < len(a) == b.shape[1]):
        raise StartupError(f"The adapter's factors of {name:.200} are not two matrices of one rank.")
    return _Saved(name, a, b)


def _plain_name(name: str) -> str:
    """Without what differs between transformers' classes and releases."""
    prefix = max((each for each in PREFIXES if name.startswith(each)), key=len)
    return name.removeprefix(prefix).replace(".block_sparse_moe.", ".mlp.").removesuffix(".layer")
