"""How likely a model finds given text."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken
import torch
import torch.nn.functional as F
from torch import Tensor

from model import GPT, pack
from training import checkpoint, options
from training.decoding import centred, centred_once, fix_logits, fix_matrices
from training.device import DTYPES, Device
from training.even import use_even_attention

Ids = Sequence[int]


def load_fixed(source: str | Path, args: Namespace, device: Device) -> GPT:
    """A model to predict with, changed as the flags ask."""
    gpt = checkpoint.load_model(source, options.changes(args))
    return fix_matrices(gpt.to(device.kind), device)


def load(args: Namespace) -> tuple[tiktoken.Encoding, GPT, Device]:
    device = Device(args)
    gpt = fix_logits(load_fixed(args.model_size, args, device), device, few_rows=False)
    use_even_attention(gpt)
    return checkpoint.tokenizer_of(gpt, args.model_size), gpt, device


def all_logits(gpt: GPT, device: Device, states: Tensor) -> Tensor:
    """(N, C) -> (N, V), in fp32, from a product in the device's precision."""
    if device.precision == "fp32" or "logits" in vars(gpt):  # fix_logits has converted it
        return gpt.logits(states)
    convert = centred if gpt.wte.weight.requires_grad else centred_once
    return F.linear(states, convert(gpt.wte.weight, DTYPES[device.precision])).float()


def score_tokens(
    gpt: GPT, device: Device, states: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability after its state, and whether it is the likeliest token."""
    # On a CPU, a few rows' logits at a time stay in the cache. An embedding that is being trained
    # would be converted again for each part, which costs more than that saves.
    at_once = not states.is_cpu or gpt.wte.weight.requires_grad
    size, logps, hits = len(states) if at_once else 6_500_000 // gpt.config.vocab_size, [], []
    for part, wanted in zip(states.split(size), targets.split(size)):
        every = all_logits(gpt, device, part).log_softmax(1)
        logps.append(-F.nll_loss(every, wanted, reduction="none"))
        hits.append(logps[-1] == every.detach().amax(1))
    return torch.cat(logps), torch.cat(hits)


def score_ends(
    gpt: GPT, device: Device, rows: Sequence[Ids], counts: Ids, start: Any = 0, cache: Any = None
) -> tuple[Tensor, Tensor]:
    """For the last `counts` tokens of each row, end to end: each one's log-probability, and whether
    it is the likeliest. Rows that differ in their last token alone are read once."""
    keys = [(tuple(row[:-1]), None if cache is None else i) for i, row in enumerate(rows)]
    ends = dict(zip(unique := dict.fromkeys(keys), np.cumsum([len(ids) for ids, _ in unique])))
    read = np.concatenate([np.arange(ends[key] - n, ends[key]) for key, n in zip(keys, counts)])
    targets = device.tensor([token for row, n in zip(rows, counts) for token in row[-n:]])
    batch = pack([ids for ids, _ in unique], device.kind, start)
    return score_tokens(gpt, device, gpt.hidden(batch, device.tensor(read), cache), targets)


@dataclass
class Question:
    context: list[int]
    answers: list[list[int]]

    def __len__(self) -> int:
        return len(self.context) + sum(map(len, self.answers))


def score_answers(gpt: GPT, device: Device, questions: list[Question], title: str) -> Tensor:
    """(questions, answers, 3): an answer's log-probability, whether greedy decoding writes all of
    it, and whether it writes its last token. An answer that a question lacks has -inf."""
    most, c = max(len(q.answers) for q in questions), gpt.config

    def summary(rows: list[list[int]], counts: list[int], *cached: Any) -> Tensor:
        scored = score_ends(gpt, device, rows, counts, *cached)
        logps, hits = (values.cpu().split(counts) for values in scored)
        return torch.tensor([[p.sum(), hit.all(), hit[-1]] for p, hit in zip(logps, hits)])

    def score(part: list[Question]) -> Tensor:
        answers = [q.answers + [[0]] * (most - len(q.answers)) for q in part]
        counts = [len(answer) for group in answers for answer in group]
        if most == 1 or max(counts) == 1:
            rows = [q.context + answer for q, group in zip(part, answers) for answer in group]
            return summary(rows, counts).view(len(part), most, 3)
        # Each context is read once. Its answers take turns in the cache's later positions.
        batch = device.pack([q.context for q in part])
        width = max(len(q.context) + max(map(len, q.answers)) for q in part)
        shape = c.n_layer, 2, len(part), c.n_head, width, c.n_embd // c.n_head
        cache = torch.zeros(shape, device=device.kind, dtype=DTYPES[device.precision])
        gpt.hidden(batch, batch.last[:1], cache[..., : batch.grid.size(1), :])
        start, turns = [len(q.context) - 1 for q in part], []
        for k in range(most):
            rows = [q.context[-1:] + group[k] for q, group in zip(part, answers)]
            turns.append(summary(rows, counts[k::most], start, cache))
        return torch.stack(turns, dim=1)

    scores = device.infer(score, questions, title)
    scores[torch.arange(most) >= torch.tensor([[len(q.answers)] for q in questions])] = -torch.inf
    return scores
