"""A word's loss: the cross-entropy of its type, and within a span that of beginning it."""

from typing import TYPE_CHECKING, cast

from fedml_ops.serving.spans import BEGINS, NEIGHBOURS, OUTSIDE, OWN, SETS, Marks, Span, column_of
from fedml_ops.tasks.base import Labels

if TYPE_CHECKING:
    from torch import Tensor

_MARGIN = 1.0
"""By which a word's type must beat its having none. A missed word costs more than one too many."""
_BEGINNING_WEIGHT = 2.0


class WordLoss:
    """Its labels are `WindowedText.tags`. They keep a word from reading one of another window."""

    def losses(self, logits: "Tensor", labels: "Tensor") -> "Tensor":
        types, begins, is_learned, follows = labels.T
        own, for_next, for_previous = logits.chunk(SETS, 1)
        joins = follows.bool()[:, None]
        around = for_next.roll(1, 0).where(joins, 0) + for_previous.where(joins, 0).roll(-1, 0)
        summed = OWN * own + NEIGHBOURS * around
        summed[:, OUTSIDE] += _MARGIN
        by_class, at_start = summed[:, :BEGINS].log_softmax(1), summed[:, BEGINS]
        of_type = -by_class.gather(1, types[:, None] % by_class.shape[1])[:, 0]
        of_start = at_start.logaddexp(logits.new_zeros(())) - at_start * begins
        return (of_type + _BEGINNING_WEIGHT * of_start * (types >= 0)) * is_learned

    def errors(self, logits: "Tensor", labels: "Tensor") -> "Tensor":
        tracked = logits.detach().requires_grad_()
        self.losses(tracked, labels).sum().backward()
        return cast("Tensor", tracked.grad)

    def any_labels(self, records: int, classes: int) -> Labels:
        return column_of([Marks((Span(0, 1, 0),), ((0, 0),))] * records)
