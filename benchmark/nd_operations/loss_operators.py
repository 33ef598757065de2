"""Loss functions, and the distances that they are built from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmark.base.dtypes import dtype_of
from benchmark.calls.tensor_spec import T, Values
from benchmark.calls.tree import Call
from benchmark.nd_operations._declaring import WEIGHTS, argument, at, fixed
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import BEYOND_CACHE, GPU, INT64, MEDIUM, SMALL, TINY, Shape, Sizes, sized, tensors
from benchmark.rules.domains import POSITIVE, PROBABILITY, WIDE, generator
from benchmark.rules.rule import Cases, Category, args

_loss = Category("loss")

_IMAGENET = (256, 1000)  # a batch of logits
_VOCABULARY = (16, 50257)  # GPT-2's
_PIXELS = (2, 21, 64, 64)  # segmentation into Pascal VOC's classes
_CHEAP = Sizes(SMALL, (TINY, _IMAGENET), (BEYOND_CACHE, GPU), (INT64,))
_COSTLY = _CHEAP._replace(default=(TINY, MEDIUM))
_CLASSES = Sizes(SMALL, (TINY, _IMAGENET, _VOCABULARY, _PIXELS), ((8192, 50257), (64, 21, 512, 512)), (INT64,))
_EMBEDDINGS = Sizes(SMALL, (TINY, (64, 128), (128, 768)), ((65536, 1024),))
_LABELS_A_SAMPLE = 3


def _pointwise(sizes: Sizes) -> Cases:
    shape = sizes.default[-1]
    return sized(lambda shape: args(T(shape), fixed(shape)), sizes).plus(args(T(shape), fixed(shape), reduction="none"))


def _target(values: Values, input: Values = WIDE) -> dict[Any, Values]:
    return at(0, "input", input) | at(1, "target", values)


_loss.op("mse_loss l1_loss smooth_l1_loss huber_loss", _pointwise(_CHEAP))
_loss.op("binary_cross_entropy", _pointwise(_COSTLY), domain=PROBABILITY)
_loss.op(
    "binary_cross_entropy_with_logits",
    _pointwise(_COSTLY).plus(args(T(MEDIUM), fixed(MEDIUM), pos_weight=fixed(MEDIUM[1:]))),
    domain=_target((0, 1)) | at(5, "pos_weight", POSITIVE),
)
_loss.op("multilabel_soft_margin_loss", _pointwise(_COSTLY), domain=_target((0, 1)))
_loss.op("soft_margin_loss hinge_embedding_loss", _pointwise(_COSTLY), domain=_target("signs"))
_loss.op("poisson_nll_loss", _pointwise(_COSTLY), domain=_target(POSITIVE, (-1, 1)))
_loss.op(
    "kl_div",
    sized(lambda shape: args(T(shape), fixed(shape), reduction="batchmean"), _CHEAP._replace(int64=())).plus(
        args(T(_IMAGENET), fixed(_IMAGENET), log_target=True, reduction="batchmean")
    ),
    domain=lambda call: _target(
        "log_probabilities" if call.kwargs.get("log_target") else "probabilities", "log_probabilities"
    ),
)
_loss.op(
    "gaussian_nll_loss",
    sized(lambda shape: args(T(shape), fixed(shape), T(shape)), _COSTLY),
    domain=at(2, "var", POSITIVE),
)
_loss.op(
    "margin_ranking_loss",
    sized(lambda shape: args(T(shape), T(shape), fixed(shape)), _CHEAP),
    domain=at(2, "target", "signs"),
)


def _labelled(shape: Shape, **keywords: Any) -> Call:
    return args(T(shape), T([shape[0], *shape[2:]], "i64"), **keywords)


def _classes(input: Values, weight_position: int = 2) -> Callable[[Call], dict[Any, Values]]:
    """A target holds the numbers of classes or, if it is not of integers, their probabilities."""

    def domain(call: Call) -> dict[Any, Values]:
        shape, dtype = argument(call, 0, "input").shape, argument(call, 1, "target").dtype
        is_index = dtype is not None and dtype_of(dtype).kind in ("int", "uint")
        target = (0, shape[min(1, len(shape) - 1)]) if is_index else "probabilities"
        return _target(target, input) | at(weight_position, "weight", POSITIVE)

    return domain


_loss.op(
    "cross_entropy",
    sized(_labelled, _CLASSES).plus(_labelled(_IMAGENET, label_smoothing=0.1), args(T(_IMAGENET), fixed(_IMAGENET))),
    domain=_classes(WIDE),
)
_loss.op("nll_loss", sized(_labelled, _CLASSES), domain=_classes((-8, 0)))
_loss.op("multi_margin_loss", sized(_labelled, _CHEAP), domain=_classes(WIDE, weight_position=4))


@generator
def label_lists(noise: Tensor) -> Tensor:
    """Each row names a few distinct classes, and is padded with -1."""
    labels = torch.full(noise.shape, -1)
    count = min(_LABELS_A_SAMPLE, noise.shape[-1])
    labels[..., :count] = noise.topk(count).indices
    return labels


_loss.op(
    "multilabel_margin_loss",
    sized(lambda shape: args(T(shape), T(shape, "i64")), Sizes(SMALL, (TINY, (128, 80), MEDIUM), (BEYOND_CACHE,))),
    domain=_target("label_lists"),
)


def _head(shape: Shape) -> Call:
    tokens, width, classes = shape
    return args(T([tokens, width]), T([classes, width]), T([tokens], "i64"))


_loss.op(
    "linear_cross_entropy",
    sized(_head, Sizes((16, 32, 64), ((16, 32, 64), (32, 768, 1000), (32, 128, 8192)), ((8192, 768, 50257),))),
    domain=lambda call: (
        at(1, "linear_weight", WEIGHTS)
        | at(2, "target", (0, argument(call, 1, "linear_weight").shape[0]))
        | {"weight": POSITIVE}
    ),
)


def _transcripts(shape: Shape) -> Call:
    steps, batch, symbols, length = shape
    return args(T([steps, batch, symbols]), T([batch, length], "i64"), T([batch], "i64"), T([batch], "i64"))


def _alignable(call: Call) -> dict[Any, Values]:
    """Symbol 0 is the blank. Repeats need one between them, so a transcript takes at most half of the steps."""
    shape = argument(call, 0, "log_probs").shape
    longest = max(min(argument(call, 1, "targets").shape[-1], shape[0] // 2), 1)
    return (
        at(0, "log_probs", "log_probabilities")
        | at(1, "targets", (1, shape[-1]))
        | at(2, "input_lengths", (shape[0], shape[0] + 1))
        | at(3, "target_lengths", ((longest + 1) // 2, longest + 1))
    )


_loss.op(
    "ctc_loss",
    sized(
        _transcripts, Sizes((16, 2, 8, 4), ((16, 2, 8, 4), (50, 8, 37, 10), (200, 2, 32, 50)), ((1000, 128, 32, 200),))
    ),
    domain=_alignable,
)

_loss.op(
    "cosine_embedding_loss",
    sized(lambda shape: args(T(shape), T(shape), fixed(shape[:1])), _EMBEDDINGS),
    domain=at(2, "target", "signs"),
)
_loss.op("triplet_margin_loss triplet_margin_with_distance_loss", tensors(3, sizes=_EMBEDDINGS))
_loss.op("cosine_similarity pairwise_distance", tensors(2, sizes=_EMBEDDINGS))
_loss.op("pdist", tensors(sizes=Sizes((16, 16), (TINY, (128, 128)), ((2048, 512),))).plus(args(T([128, 128]), p=1)))

run_loss_operators_benchmarks = category_runner("loss")
