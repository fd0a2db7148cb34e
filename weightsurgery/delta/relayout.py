"""Updates that were rearranged into another layout. Low-rank ones stay low-rank where whole rows or columns moved."""

from weightsurgery.delta.dense import Dense
from weightsurgery.delta.low_rank import LowRank
from weightsurgery.delta.update import Update
from weightsurgery.tensors.compare import same_values
from weightsurgery.tensors.rearrange import (
    Columns,
    Run,
    SideBySide,
    Stitched,
    Transposed,
    columns,
    concatenated,
    side_by_side,
    stitch,
)
from weightsurgery.tensors.tensor import Tensor, matrix_shape
from weightsurgery.tensors.views import Zeros


def as_update(view: Tensor) -> Update:
    """A view over updates, as an update of the most specific kind."""
    if isinstance(view, Update):
        return view
    return _factored(view) or Dense(view)


def _factored(view: Tensor) -> LowRank | None:
    match view:
        case Update():
            return view.factors
        case Transposed():
            inner = _factored(view.parts[0])
            return inner and inner.transposed()
        case Columns():
            inner = _factored(view.parts[0])
            return inner and LowRank(view.label, view.shape, inner.left, columns(inner.right, view.chosen))
        case SideBySide():
            turned = _factored(concatenated([_turned(part) for part in view.parts]))
            return turned and turned.transposed()
        case Stitched() if len(view.shape) > 1:
            return _stacked_rows(view)
    return None


def _turned(matrix: Tensor) -> Tensor:
    return Zeros(matrix, matrix.shape[::-1]) if isinstance(matrix, Zeros) else Transposed(matrix)


def _stacked_rows(view: Stitched) -> LowRank | None:
    """Rows of several low-rank updates. Their ranks add up, except where they share a right factor."""
    width = matrix_shape(view.shape)[1]
    if any(run.start % width or run.length % width for run in view.runs):
        return None
    terms = {part: _factored(part) for part in view.parts if not isinstance(part, Zeros)}
    groups: list[dict[Tensor, LowRank]] = []
    for part, term in terms.items():
        if term is None or term.right.shape[1] != width:
            return None
        group = next((each for each in groups if _share_right(next(iter(each.values())), term)), None)
        if group is None:
            groups.append(group := {})
        group[part] = term
    lefts = [_left_factor(view, width, group) for group in groups]
    rights = [next(iter(group.values())).right for group in groups]
    left = lefts[0] if len(lefts) == 1 else side_by_side(lefts)
    return LowRank(view.label, view.shape, left, concatenated(rights))


def _share_right(first: LowRank, second: LowRank) -> bool:
    return first.right.dtype == second.right.dtype and same_values(first.right, second.right)


def _left_factor(view: Stitched, width: int, terms: dict[Tensor, LowRank]) -> Tensor:
    """The left factors of these parts in the view's rows, and zeros in the other rows."""
    shape = view.shape[0], next(iter(terms.values())).rank
    zeros = Zeros(view, shape)

    def rows_of_factor(run: Run) -> Run:
        start, length = (count // width * shape[1] for count in (run.start, run.length))
        return Run(terms[run.tensor].left, start, length) if run.tensor in terms else Run(zeros, 0, length)

    return stitch(map(rows_of_factor, view.runs), shape)
