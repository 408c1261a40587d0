"""Weights laid out for inference: converted once, and not for every batch or token."""

import copy
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from extras import int_kernels, matrices
from extras.lora import LoRA
from extras.qat import Rounded
from extras.quantize import Quantized
from model import GPT, Block
from training.cuda_graph import replay_steps
from training.device import DTYPES, Device, best_precision


class FixedLinear(nn.Module):
    """A linear layer that cannot be trained."""

    def __init__(self, weight: Tensor, bias: Tensor | None, device: Device, few_rows: bool) -> None:
        super().__init__()
        dtype = DTYPES[device.precision]
        self.weight = weight.detach().to(dtype)
        self.bias = None if bias is None else bias.detach().to(dtype)
        self.then: tuple[str, list[Any], str] = "none", [], ""  # what oneDNN does to the product
        # BLAS copies the matrix into its own blocked order on each call, which for a few rows
        # costs more than the product. oneDNN can keep it in that order. With hundreds of rows in
        # fp32, BLAS is the faster.
        pays = few_rows if device.precision == "fp32" else device.precision == best_precision("cpu")
        if weight.is_cpu and pays and torch.cpu._is_avx2_supported():
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 16)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if self.weight.is_mkldnn:
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, *self.then)
        return F.linear(x, self.weight, self.bias)


def centred(embedding: Tensor, dtype: torch.dtype) -> Tensor:
    """The output matrix less its mean row: the same probabilities, from logits that are small
    enough to survive half precision."""
    mean = embedding.mean(0)
    return torch.cat([(rows - mean).to(dtype) for rows in embedding.split(4096)])


centred_once = lru_cache(maxsize=1)(centred)  # for an embedding that is not being trained


@torch.no_grad()
def fix_matrices(gpt: GPT, device: Device, few_rows: bool = False) -> GPT:
    """Convert the blocks in place. The model can then no longer be trained or saved."""
    for parent, name, layer in matrices(gpt.h):
        merges = isinstance(layer, LoRA) and isinstance(layer.base, nn.Linear)
        if merges or (isinstance(layer, Quantized) and layer.kind == "bf16"):
            layer = layer.plain()
        if type(layer) is nn.Linear:
            parent[name] = FixedLinear(layer.weight, layer.bias, device, few_rows)
    for block in (module for module in gpt.modules() if isinstance(module, Block)):
        up, gelu = block.mlp["c_fc"], block.activation
        if isinstance(up, FixedLinear) and up.weight.is_mkldnn and isinstance(gelu, nn.GELU):
            up.then, block.activation = ("gelu", [], gelu.approximate), nn.Identity()
    return gpt.eval()


def fixed_copy(gpt: GPT, device: Device) -> GPT:
    """A model to predict with, as `gpt` is now. It shares all that it does not convert."""
    fixed = [module for module in gpt.modules() if isinstance(module, FixedLinear)]
    shared = {id(part): part for part in (*gpt.parameters(), *gpt.buffers(), *fixed)}
    return fix_matrices(copy.deepcopy(gpt, shared), device)


@torch.no_grad()
def fix_logits(gpt: GPT, device: Device, few_rows: bool, head: nn.Module | None = None) -> GPT:
    """Convert the output layer, or put `head` in its place. It then gives all logits or none."""
    if head is None:
        weight: Tensor = gpt.wte.weight
        if device.precision != "fp32":
            weight = centred(weight, DTYPES[device.precision])
        head = FixedLinear(weight, None, device, few_rows)
    gpt.logits = lambda states: head(states).float()  # type: ignore[assignment,method-assign,misc]
    return gpt


@torch.no_grad()
def for_decoding(gpt: GPT, device: Device) -> GPT:
    """fix_matrices and fix_logits, with integer kernels for a quantized model and, on CUDA, a
    recorded graph for one that has no adapter or quantized matrix left."""
    for parent, name, layer in matrices(gpt.h):
        if isinstance(layer, Rounded):
            parent[name] = Quantized(layer, layer.kind)
    with device.eager():
        head = int_kernels.convert(gpt.eval())
    fix_logits(fix_matrices(gpt, device, few_rows=True), device, few_rows=True, head=head)
    plain = all(isinstance(layer, FixedLinear) for *_, layer in matrices(gpt.h))
    if device.kind == "cuda" and plain and all(isinstance(block, Block) for block in gpt.h):
        replay_steps(gpt)
    return gpt
