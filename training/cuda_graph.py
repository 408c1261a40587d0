"""Decoding steps as one CUDA graph. Launching a step's few hundred small kernels one by one takes
longer than running them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from model import GPT, Batch, pack

Step = Callable[[], Tensor]
side_stream = cache(lambda: torch.cuda.Stream())  # one for all graphs: each gets a cuBLAS workspace


def record(step: Step) -> Step:
    """A function that runs the kernels of `step` again, on the same memory."""
    graph, main, side = torch.cuda.CUDAGraph(), torch.cuda.current_stream(), side_stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        step()  # libraries set themselves up in their first call, which cannot be recorded
    main.wait_stream(side)
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        states = step()

    def replay() -> Tensor:
        graph.replay()
        return states

    return replay


def replay_steps(gpt: GPT) -> None:
    """Record a step once for each cache that `gpt.stream` makes, and replay it from then on.

    A graph's shapes are fixed, so it covers the whole cache and not the part in use. Attention
    masks the later positions, and nothing reads the rows that have finished.
    """
    plain, recorded = gpt.hidden, WeakIdKeyDictionary()

    def hidden(batch: Batch, read: Any = None, cache: Any = None, embeds: Any = None) -> Tensor:
        whole = None if cache is None else cache._base  # `stream` passes a view of it
        if whole is None or read is not None or embeds is not None or batch.grid.size(1) > 1:
            return plain(batch, read, cache, embeds)
        inputs, replay = recorded.get(whole) or (pack([[0]] * whole.size(2), whole.device), None)
        live = len(batch.ids)
        inputs.ids[:live], inputs.pos[:live] = batch.ids, batch.pos
        if replay is None:
            replay = record(lambda: plain(inputs, None, whole))
            recorded[whole] = inputs, replay
        return replay()[:live]

    gpt.hidden = hidden  # type: ignore[method-assign]
