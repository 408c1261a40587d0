"""Without a GPU, a traced program stands in for the graph. It too runs no Python of the step again,
works on the tensors that it was recorded with, and refuses to read a value back to the host."""

from argparse import Namespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import extras
from tests.helpers import tiny_gpt
from training import cuda_graph
from training.decoding import for_decoding
from training.device import Device

PROMPTS = [[5, 6, 7], [9], [5, 6, 7], [3, 1, 4, 1, 5, 9, 2, 6]]


def logits_seen(gpt):
    """Rows end at different steps, and two outgrow the context, which makes new caches."""
    seen = []

    def steer(rows, logits):
        seen.append(logits.cpu().clone())
        return logits

    gpt.generate(PROMPTS, 36, 0, stop=lambda row, new: len(new) == [3, 36, 9, 30][row], steer=steer)
    return torch.cat(seen)


@pytest.mark.parametrize("spec", [{}, {"window": 4, "sinks": 1}])
def test_replayed_steps_give_the_logits_of_plain_ones(monkeypatch, spec):
    gpt, recordings = tiny_gpt(), []
    extras.apply(gpt, spec)
    expected = logits_seen(gpt)

    def record(step):
        recordings.append(make_fx(step)())
        return recordings[-1]

    monkeypatch.setattr(cuda_graph, "record", record)
    cuda_graph.replay_steps(gpt)
    torch.testing.assert_close(logits_seen(gpt), expected, atol=1e-4, rtol=0)
    assert len(recordings) == 3  # one for each cache, in 36 steps


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_cuda_graph_gives_the_logits_of_the_cpu():
    flags = dict(device="cuda", precision="fp32", use_gpu=True, max_tokens=None, compile=False)
    gpt = for_decoding(tiny_gpt().cuda(), Device(Namespace(**flags)))
    assert "hidden" in vars(gpt)
    torch.testing.assert_close(logits_seen(gpt), logits_seen(tiny_gpt()), atol=1e-3, rtol=0)
