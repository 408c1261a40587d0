"""--prefix_loss WEIGHT: ask for the label after every token, and not only after the last.

A long review then gives hundreds of training signals for the price of one. Later tokens have seen
more and count more: the "linear label gain" of Dai & Le (2015), arXiv:1511.01432.
"""

from torch import Tensor, nn

from model import Batch


def with_prefixes(
    criterion: nn.Module, logits: Tensor, labels: Tensor, batch: Batch, weight: float
) -> Tensor:
    """Each token's part of the loss, (N,), from its (N, labels) logits. A row's parts add up to
    its last token's loss, plus `weight` times a weighted mean over all its tokens."""
    row, seen = batch.cell // batch.grid.size(1), batch.pos + 1
    length = seen[batch.last][row]
    gain = seen / (length * (length + 1) / 2)
    return criterion(logits, labels[row]) * ((seen == length) + weight * gain)
