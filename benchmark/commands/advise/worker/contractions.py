"""Rewrites any mix of products, sums and rearranged axes as one contraction, in its cheapest order.

`matmul`, `einsum`, `(a * b).sum(d)`, `expand`, `diag` and `trace` can all be stated in Einstein's notation. So the
operators that lead to a node are read into one formula, which is then written out again, two factors at a time:

    (x[:, :, None] * y[None]).sum(1)    ij,jk->ik       x @ y
    x @ y @ v                           ij,jk,k->i      x @ (y @ v)
    (x @ y).diagonal()                  ij,ji->i        (x * y.mT).sum(1)
    x.diag() @ y                        i,ij->ij        x.unsqueeze(1) * y

An axis along which an operand is only broadcast gets no label in that operand, so nothing is copied for it.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import string
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from benchmark.base.errors import UsageError
from benchmark.base.vocabulary import SuggestionKind
from benchmark.calls.parser import parse_call
from benchmark.commands.advise.messages import Idea
from benchmark.commands.advise.worker.subgraphs import Rewrite, Subgraph
from benchmark.commands.advise.worker.tracing import arguments_of, name_of

Labels = list[int]  # one for each axis of a tensor; axes with the same label run through their indices together

_MOST_FACTORS = 6  # every order of them is priced
_MOST_DEPTH = 12  # of the operators that are read, which keeps a long chain of views or scalings cheap
_WORTH_REORDERING = 0.8  # of the original's multiplications
_MATRIX_PRODUCTS = ("matmul", "linalg_matmul", "mm", "bmm", "mv", "dot")
_EXPANDING = ("expand", "expand_as", "broadcast_to", "repeat")
_WITH_OWN_NOTATION = ("einsum", "tensordot", "inner", "linalg_vecdot")  # a plain `@` may be faster than these


def rewrites(root: fx.Node) -> Iterator[Rewrite]:
    """Yield other ways to contract: for all the products that lead to `root`, and for `root` by itself."""
    name = name_of(root)
    if name not in _READERS:
        return
    with contextlib.suppress(_NoContraction, UsageError):
        writer = _Writer(formula := _Formula(root, _MOST_DEPTH))
        is_cheaper = writer.multiplications < _WORTH_REORDERING * formula.multiplications
        if len(formula.nodes) > 1 and (is_cheaper or formula.has_needless_temporary):
            yield from writer.rewrites(writer.texts(_Style))
    if name in (*_MATRIX_PRODUCTS, "linear", *_WITH_OWN_NOTATION):
        with contextlib.suppress(_NoContraction, UsageError):
            writer = _Writer(formula := _Formula(root, depth=1))
            same_work = []  # texts that would only say the root again, and are not worth timing
            if name not in _WITH_OWN_NOTATION:
                has_batch = any(len(factor.labels) > 2 for factor in formula.factors)
                same_work = writer.texts([_Style.MATMUL] if has_batch else [_Style.MATMUL, _Style.EINSUM])
                same_work = [text for text in same_work if not (has_batch and "einsum" in text)]
            yield from writer.rewrites([text for text in writer.texts(_Style) if text not in same_work])


# Reading operators into a formula


class _NoContraction(Exception):
    """The operators are no product of several tensors, or use a feature that a formula cannot state."""


class _Factor(NamedTuple):
    """A tensor that goes into a formula."""

    node: fx.Node
    labels: Labels


class _Formula:
    """`scale` times the product of `factors`, summed over all labels that are not in `output`."""

    def __init__(self, root: fx.Node, depth: int) -> None:
        """Read `root` and the operators before it, to a depth of so many. Raises _NoContraction."""
        self.factors: list[_Factor] = []
        self.scale: float = 1
        self.nodes: list[fx.Node] = []  # that the formula stands for
        self.sizes: list[int] = []  # by label
        self.multiplications = 0  # roughly, as the operators are written
        self.has_needless_temporary = False  # an operand is expanded, or a product is stored only to be summed
        self._joined: dict[int, int] = {}  # each label that has turned out to be another, with that other
        self._diagonal_axes: list[tuple[int, int]] = []  # of each diagonal matrix; they are joined last
        self._on_a_diagonal: set[int] = set()  # the numbers of the factors that fill such a matrix
        self._depth_left = depth

        output = self._read_operator(root)
        outputs_with_zeros = self._outputs_by_factor(output)
        for first, second in self._diagonal_axes:
            self._join(first, second)
        # For each factor that the zeros beside a diagonal carry further than the formula does: the output's labels
        # that it has in the original.
        self.spread_by_zeros = {
            number: {self._final(output[axis]) for axis in before}
            for number, (before, after) in enumerate(
                zip(outputs_with_zeros, self._outputs_by_factor(output), strict=True)
            )
            if before != after and number not in self._on_a_diagonal
        }
        self.output = [*map(self._final, output)]
        self.factors = [_Factor(node, [*map(self._final, labels)]) for node, labels in self.factors]

        unused = {*map(self._final, range(len(self.sizes)))}.difference(*(factor.labels for factor in self.factors))
        self.scale *= self.volume(unused.difference(self.output))  # a sum along an axis that was only expanded
        is_expanded = self.volume(unused.intersection(self.output)) > 1
        is_diagonal = len(set(self.output)) < len(self.output)
        if is_expanded or is_diagonal or 0 in self.sizes or not 2 <= len(self.factors) <= _MOST_FACTORS:
            raise _NoContraction

    def volume(self, labels: Collection[int]) -> int:
        """Return the number of elements that these labels span."""
        return math.prod(self.sizes[label] for label in labels)

    # Labels

    def _new_label(self, size: int) -> int:
        self.sizes.append(size)
        return len(self.sizes) - 1

    def _final(self, label: int) -> int:
        """Return the label that stands for all those which this one has been joined with."""
        while label in self._joined:
            label = self._joined[label]
        return label

    def _join(self, first: int, second: int) -> int:
        """Make two axes one, and return its label. An axis of size 1 is broadcast, and so stays apart."""
        first = self._final(first)
        second = self._final(second)
        if self.sizes[first] != self.sizes[second]:
            if min(self.sizes[first], self.sizes[second]) != 1:
                raise _NoContraction
            return max(first, second, key=self.sizes.__getitem__)
        if first != second:
            self._joined[second] = first
        return first

    def _broadcast(self, first: Labels, second: Labels) -> Labels:
        """Join two tensors' axes from the last one on, and return the result's."""
        shorter, longer = sorted((first, second), key=len)
        extra = len(longer) - len(shorter)
        return [*longer[:extra], *map(self._join, longer[extra:], shorter)]

    def _outputs_by_factor(self, output: Labels) -> list[set[int]]:
        """Return which axes of the output each factor has, as far as labels have been joined."""
        return [
            {axis for axis, label in enumerate(output) if self._final(label) in map(self._final, factor.labels)}
            for factor in self.factors
        ]

    def _count(self, *operands: Labels) -> None:
        """Count the multiplications of one product."""
        self.multiplications += self.volume({self._final(label) for labels in operands for label in labels})

    # Nodes

    def _read(self, node: Any) -> Labels:
        """Return the labels of an operand. One that cannot be read into the formula becomes a factor."""
        if not isinstance(node, fx.Node) or not isinstance(node.meta.get("val"), Tensor):
            raise _NoContraction
        if self._depth_left and len(node.users) == 1 and len(self.factors) <= _MOST_FACTORS and _is_readable(node):
            return self._read_operator(node)
        self.factors.append(_Factor(node, [*map(self._new_label, node.meta["val"].shape)]))
        return list(self.factors[-1].labels)

    def _read_operator(self, node: fx.Node) -> Labels:
        if not _is_readable(node):
            raise _NoContraction
        self.nodes.append(node)
        self._depth_left -= 1
        labels = _READERS[name_of(node)](self, node, arguments_of(node))
        self._depth_left += 1
        return labels

    # One reader for each kind of operator. It takes the node and its arguments, and returns its result's labels.

    def read_matmul(self, node: fx.Node, arguments: dict[str, Any]) -> Labels:
        return self._multiply_matrices(self._read(node.args[0]), self._read(node.args[1]))

    def _multiply_matrices(self, left: Labels, right: Labels) -> Labels:
        self._join(left[-1], right[-2:][0])
        columns = right[-1:] if len(right) > 1 else []
        labels = [*self._broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns]
        self._count(left, right)
        return labels

    def read_linear(self, node: fx.Node, arguments: dict[str, Any]) -> Labels:
        return self._multiply_matrices(self._read(node.args[0]), self._read(node.args[1])[::-1])

    def read_tensordot(self, node: fx.Node, arguments: dict[str, Any]) -> Labels:
        left = self._read(node.args[0])
        right = self._read(node.args[1])
        left_axes = arguments.get("dims_self", [-1])  # `inner` has the last ones
        right_axes = arguments.get("dims_other", [-1])
        if not (left and right):
            raise _NoContraction
        for left_axis, right_axis in zip(left_axes, right_axes, strict=True):
            self._join(left[left_axis], right[right_axis])
        self._count(left, right)
        return _without(left, left_axes) + _without(right, right_axes)

    def read_outer(self, node: fx.Node, arguments: dict[str, Any]) -> Labels:
        labels = self._read(node.args[0]) + self._read(node.args[1])
        self._count(labels)
        return labels

    def read_vecdot(self, node: fx.Node, arguments: dict[str, Any]) -> Labels:
        return _without(self.read_mul(node, arguments), [arguments["dim"]])

    def read_einsum(self, node: fx.Node, arguments: dict[str, Any]) -> Labels:
        terms, arrow, output = arguments["equation"].replace(" ", "").replace("...", ".").partition("->")
        operands = [*map(self._read, arguments["tensors"])]
        by_letter: dict[str, int] = {}
        batch: Labels = []  # what the ellipsis stands for
        for term, labels in zip(terms.split(","), operands, strict=True):
            before, _, after = term.partition(".")
            end = len(labels) - len(after)
            batch = self._broadcast(batch, labels[len(before) : end])
            for letter, label in zip(before + after, labels[: len(before)] + labels[end:], strict=True):
                by_letter[letter] = self._join(by_letter.get(letter, label), label)
        if not arrow:
            output = "." + "".join(sorted(letter for letter in by_letter if terms.count(letter) == 1))
        self._count(*operands)
        return [label for letter in output for label in (batch if letter == "." else [by_letter[letter]])]

    def read_mul(self, node: fx.Node, arguments: dict[str, Any]) -> Labels:
        left = self._read(node.args[0])
        if isinstance(number := node.args[1], int | float):
            self.scale *= 1 / number if name_of(node) == "div" else number
            return left
        labels = self._broadcast(left, self._read(node.args[1]))
        self._count(labels)
        return labels

    def read_sum(self, node: fx.Node, arguments: dict[str, Any]) -> Labels:
        multiplications_before = self.multiplications
        labels = self._read(node.args[0])
        self.has_needless_temporary |= self.multiplications > multiplications_before
        if not labels:
            return labels
        axes = {axis % len(labels) for axis in arguments.get("dim") or range(len(labels))}
        if name_of(node) == "mean":
            self.scale /= self.volume([labels[axis] for axis in axes]) or 1
        if arguments.get("keepdim"):
            return [self._new_label(1) if axis in axes else label for axis, label in enumerate(labels)]
        return _without(labels, axes)

    def read_permutation(self, node: fx.Node, arguments: dict[str, Any]) -> Labels:
        """Read a view that moves axes. On a tensor whose sizes are all different, it shows where each one goes."""
        labels = self._read(node.args[0])
        probe = node.meta["val"].new_empty([*range(len(labels))], device="meta")
        target: Any = node.target
        return [labels[axis] for axis in target(probe, *node.args[1:], **node.kwargs).shape]

    def read_unit_axes(self, node: fx.Node, arguments: dict[str, Any]) -> Labels:
        """Read a view that only adds or drops axes of size 1."""
        longer = (label for label in self._read(node.args[0]) if self.sizes[label] != 1)
        return [self._new_label(1) if size == 1 else next(longer) for size in node.meta["val"].shape]

    def read_expand(self, node: fx.Node, arguments: dict[str, Any]) -> Labels:
        self.has_needless_temporary = True
        return self._broadcast(self._read(node.args[0]), [*map(self._new_label, node.meta["val"].shape)])

    def read_diagonal(self, node: fx.Node, arguments: dict[str, Any]) -> Labels:
        """Read `diagonal`, `trace`, or `diag` of a matrix."""
        labels = self._read(node.args[0])
        axes = arguments.get("dim1", 0), arguments.get("dim2", 1)
        if self.sizes[labels[axes[0]]] != self.sizes[labels[axes[1]]]:
            raise _NoContraction
        diagonal = self._join(labels[axes[0]], labels[axes[1]])
        return [] if name_of(node) == "trace" else [*_without(labels, axes), diagonal]

    def read_diag(self, node: fx.Node, arguments: dict[str, Any]) -> Labels:
        """Read `diag` or `diag_embed`, which make a diagonal matrix of a vector."""
        if node.meta["val"].dim() == 1:
            return self.read_diagonal(node, arguments)
        first_factor = len(self.factors)
        labels = self._read(node.args[0])
        self._on_a_diagonal.update(range(first_factor, len(self.factors)))
        column = self._new_label(self.sizes[labels[-1]])
        self._diagonal_axes.append((labels[-1], column))
        return [*labels, column]


_Reader = Callable[[_Formula, fx.Node, dict[str, Any]], Labels]
_UNIT_AXIS_VIEWS = ("unsqueeze", "squeeze", "view", "reshape", "slice", "alias", "contiguous")
_READERS: dict[str, _Reader] = {
    **dict.fromkeys(_MATRIX_PRODUCTS, _Formula.read_matmul),
    **dict.fromkeys(("tensordot", "inner"), _Formula.read_tensordot),
    **dict.fromkeys(("mul", "div"), _Formula.read_mul),
    **dict.fromkeys(("sum", "mean"), _Formula.read_sum),
    **dict.fromkeys(("t", "numpy_T", "mT", "transpose", "swapaxes", "permute", "movedim"), _Formula.read_permutation),
    **dict.fromkeys(_UNIT_AXIS_VIEWS, _Formula.read_unit_axes),
    **dict.fromkeys(_EXPANDING, _Formula.read_expand),
    **dict.fromkeys(("diagonal", "linalg_diagonal", "trace"), _Formula.read_diagonal),
    **dict.fromkeys(("diag", "diag_embed"), _Formula.read_diag),
    "linear": _Formula.read_linear,
    "outer": _Formula.read_outer,
    "linalg_vecdot": _Formula.read_vecdot,
    "einsum": _Formula.read_einsum,
}


def _is_readable(node: fx.Node) -> bool:
    """Return whether a formula can state the node, with the arguments that it has."""
    name = name_of(node)
    if name not in _READERS:
        return False
    arguments = arguments_of(node)
    if any(arguments.get(option) for option in ("bias", "offset", "diagonal", "rounding_mode", "out")):
        return False
    source = node.all_input_nodes[0].meta.get("val")
    result = node.meta["val"]
    if not isinstance(source, Tensor) or source.layout != torch.strided or source.is_nested:
        return False
    if source.dtype != result.dtype:
        return False
    if name in _UNIT_AXIS_VIEWS:
        return [size for size in source.shape if size != 1] == [size for size in result.shape if size != 1]
    if name == "repeat":  # of axes of size 1, it is an `expand` that copies
        return all(old in (1, new) for old, new in zip(source.shape[::-1], result.shape[::-1], strict=False))
    if name == "div":
        return isinstance(node.args[1], int | float) and node.args[1] != 0
    if name == "diag_embed":
        return (arguments["dim1"], arguments["dim2"]) == (-2, -1)
    return True


def _without(labels: Labels, axes: Collection[int]) -> Labels:
    """Return the labels without those of some axes, which may count from the end."""
    return [label for axis, label in enumerate(labels) if axis not in axes and axis - len(labels) not in axes]


# Writing a formula as operators


class _Style(Enum):
    """How a pair of operands is contracted. Which is fastest depends on the shapes, so all are tried."""

    MATMUL = auto()  # with `@` where the axes allow it, and else with `einsum`
    ELEMENTWISE = auto()  # as `(a * b).sum(...)` where that product is no larger than an operand
    EINSUM = auto()  # which folds broadcast axes into the rows of one product
    SWAPPED = auto()  # the same with the operands swapped, which computes the transposed product


class _Term(NamedTuple):
    """A tensor as text that a method can follow, with its labels."""

    text: str
    labels: Labels


class _Writer:
    """Writes a formula in the order that takes the fewest multiplications."""

    def __init__(self, formula: _Formula) -> None:
        """Raises UsageError for a factor that `T` cannot describe."""
        self._formula = formula
        self._subgraph = Subgraph.of(formula.nodes)
        self._terms = [_Term(self._subgraph.lets[node].name, labels) for node, labels in formula.factors]
        self._all = frozenset(range(len(self._terms)))
        self._best_split = cache(self._find_best_split)
        self.multiplications = self._best_split(self._all)[0]

    def rewrites(self, texts: Iterable[str]) -> Iterator[Rewrite]:
        """Yield each text as a rewrite of the formula's operators."""
        lets = {let.name: let for let in self._subgraph.lets.values()}
        for text in texts:
            yield Rewrite(self._subgraph, parse_call(text, lets), Idea((SuggestionKind.SPELLING,)))

    def texts(self, styles: Iterable[_Style]) -> list[str]:
        """Return the formula in each of the styles.

        In a product with a diagonal matrix, the zeros turn a NaN or an infinity of another factor into a row of NaN.
        So each text also comes with terms that do the same, and the vetting decides which is needed.
        """
        formula = self._formula
        output = [label for label in formula.output if any(label in term.labels for term in self._terms)]
        texts = []
        for style in styles:
            product = _aligned(self._contracted(self._all, style, output), formula.output, keeps_rank=True)
            texts.append(product if formula.scale == 1 else f"{product} * {formula.scale!r}")
        spreading = ""
        for number, kept in formula.spread_by_zeros.items():
            if formula.factors[number].node.meta["val"].is_floating_point():
                zeros = _Term(f"({self._terms[number].text} * 0)", self._terms[number].labels)
                spreading += f" + {_aligned(self._reduced(zeros, kept), formula.output)}"
        return list(dict.fromkeys([*texts, *(text + spreading for text in texts)]))

    def _needed_labels(self, numbers: frozenset[int]) -> set[int]:
        """Return the labels that the product of some factors keeps: those that the output or another factor has."""
        inside = {label for number in numbers for label in self._terms[number].labels}
        outside = {label for number in self._all - numbers for label in self._terms[number].labels}
        return inside & outside.union(self._formula.output)

    def _find_best_split(self, numbers: frozenset[int]) -> tuple[int, frozenset[int]]:
        """Return the least multiplications for the product of some factors, and the left side of its last step."""
        first, *rest = sorted(numbers)
        choices = []
        for count in reversed(range(len(rest))):  # of equal costs the first wins, which is left to right
            for others in itertools.combinations(rest, count):
                left = frozenset({first, *others})
                right = numbers - left
                step = self._formula.volume(self._needed_labels(left) | self._needed_labels(right))
                choices.append((step + self._best_split(left)[0] + self._best_split(right)[0], left))
        return min(choices, key=lambda choice: choice[0], default=(0, numbers))

    def _contracted(self, numbers: frozenset[int], style: _Style, order: Labels | None = None) -> _Term:
        """Return the product of some factors. `order` is the one in which the whole result needs its labels."""
        needed = self._needed_labels(numbers)
        if len(numbers) == 1:
            return self._reduced(self._terms[min(numbers)], needed)
        left_numbers = self._best_split(numbers)[1]
        left = self._contracted(left_numbers, style)
        right = self._contracted(numbers - left_numbers, style)
        widest_first = sorted((left.labels, right.labels), key=len, reverse=True)
        labels = list(dict.fromkeys(itertools.chain(*widest_first)))
        kept = [label for label in labels if label in needed] if order is None else order
        if len(kept) == len(labels):
            return _Term(f"({_aligned(left, kept)} * {_aligned(right, kept)})", kept)
        if style is _Style.ELEMENTWISE and len(labels) == len(widest_first[0]):
            return self._reduced(_Term(f"({_aligned(left, labels)} * {_aligned(right, labels)})", labels), needed)
        if style is _Style.MATMUL and not kept and len(labels) > 1:
            return _Term(f"({left.text}.flatten() @ {_aligned(right, left.labels)}.flatten())", kept)
        if style in (_Style.MATMUL, _Style.ELEMENTWISE):
            for product in _matrix_products(left, right):
                if product.labels == kept or (order is None and set(product.labels) == needed):
                    return product
        return _einsum([right, left] if style is _Style.SWAPPED else [left, right], kept)

    def _reduced(self, term: _Term, needed: Collection[int]) -> _Term:
        """Return the term with each needed label once, and summed over the others."""
        kept = [label for label in dict.fromkeys(term.labels) if label in needed]
        if len(set(term.labels)) < len(term.labels):
            return _einsum([term], kept)
        axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
        if not axes:
            return term
        method = "squeeze" if self._formula.volume([term.labels[axis] for axis in axes]) == 1 else "sum"
        argument = axes[0] if len(axes) == 1 else axes
        return _Term(f"{term.text}.{method}({argument if kept else ''})", kept)


def _aligned(term: _Term, labels: Labels, keeps_rank: bool = False) -> str:
    """Return the term's text with its axes in the order of `labels`, and with an axis of size 1 for each it lacks.

    Broadcasting supplies those in front, so they are only written with `keeps_rank`.
    """
    text = term.text
    order = [term.labels.index(label) for label in labels if label in term.labels]
    unchanged = sorted(order)
    if order != unchanged:
        text += ".mT" if order[:-2] == unchanged[:-2] else f".permute({order})"
    if not keeps_rank:
        labels = list(itertools.dropwhile(lambda label: label not in term.labels, labels))
    return text + "".join(f".unsqueeze({axis})" for axis, label in enumerate(labels) if label not in term.labels)


def _matrix_products(first: _Term, second: _Term) -> Iterator[_Term]:
    """Yield each way to write a product of two terms with `@`, in either order and with either one transposed."""

    def as_is_and_transposed(term: _Term) -> Iterator[_Term]:
        yield term
        if len(term.labels) > 1:
            yield _Term(f"{term.text}.mT", [*term.labels[:-2], term.labels[-1], term.labels[-2]])

    for sides in ((first, second), (second, first)):
        for left, right in itertools.product(*map(as_is_and_transposed, sides)):
            if not left.labels or left.labels[-1:] != right.labels[-2:][:1]:
                continue
            batches = left.labels[:-2], right.labels[:-2]
            columns = right.labels[-1:] if len(right.labels) > 1 else []
            labels = [*max(batches, key=len), *left.labels[-2:-1], *columns]
            if (batches[0] == batches[1] or not all(batches)) and len(set(labels)) == len(labels):
                yield _Term(f"({left.text} @ {right.text})", labels)


def _einsum(terms: Sequence[_Term], output: Labels) -> _Term:
    """Return the product of the terms as one call of `einsum`."""
    labels = dict.fromkeys(label for term in terms for label in term.labels)
    letters = dict(zip(labels, string.ascii_letters, strict=False))
    if len(letters) < len(labels):
        raise _NoContraction
    inputs = ",".join("".join(letters[label] for label in term.labels) for term in terms)
    equation = f"{inputs}->{''.join(letters[label] for label in output)}"
    return _Term(f"einsum({equation!r}, {', '.join(term.text for term in terms)})", output)
