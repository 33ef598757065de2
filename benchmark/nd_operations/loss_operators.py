"""Loss functions, and the distances that they are built from."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmark.base.dtypes import dtype_of
from benchmark.calls.tensor_spec import T, Values
from benchmark.calls.tree import Call
from benchmark.nd_operations._declaring import (
    WEIGHTS,
    argument,
    domain_of,
    element_bytes,
    elements,
    shape_of,
    without_grad,
)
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
    """Return cases of an input and a target of one shape, and one more without a reduction."""
    shape = sizes.default[-1]
    return sized(lambda shape: args(T(shape), without_grad(shape)), sizes).plus(
        args(T(shape), without_grad(shape), reduction="none")
    )


def _input_and_target(values: Values, input: Values = WIDE) -> dict[Any, Values]:
    """Return the domain that gives a loss's target `values`, and its input `input`."""
    return domain_of(0, "input", input) | domain_of(1, "target", values)


_loss.op("mse_loss l1_loss smooth_l1_loss huber_loss", _pointwise(_CHEAP))
_loss.op("binary_cross_entropy", _pointwise(_COSTLY), domain=PROBABILITY)
_loss.op(
    "binary_cross_entropy_with_logits",
    _pointwise(_COSTLY).plus(args(T(MEDIUM), without_grad(MEDIUM), pos_weight=without_grad(MEDIUM[1:]))),
    domain=_input_and_target((0, 1)) | domain_of(5, "pos_weight", POSITIVE),
)
_loss.op("multilabel_soft_margin_loss", _pointwise(_COSTLY), domain=_input_and_target((0, 1)))
_loss.op("soft_margin_loss hinge_embedding_loss", _pointwise(_COSTLY), domain=_input_and_target("signs"))
_loss.op("poisson_nll_loss", _pointwise(_COSTLY), domain=_input_and_target(POSITIVE, (-1, 1)))
_loss.op(
    "kl_div",
    sized(lambda shape: args(T(shape), without_grad(shape), reduction="batchmean"), _CHEAP._replace(int64=())).plus(
        args(T(_IMAGENET), without_grad(_IMAGENET), log_target=True, reduction="batchmean")
    ),
    domain=lambda call: _input_and_target(
        "log_probabilities" if call.kwargs.get("log_target") else "probabilities", "log_probabilities"
    ),
)
_loss.op(
    "gaussian_nll_loss",
    sized(lambda shape: args(T(shape), without_grad(shape), T(shape)), _COSTLY),
    domain=domain_of(2, "var", POSITIVE),
)
_loss.op(
    "margin_ranking_loss",
    sized(lambda shape: args(T(shape), T(shape), without_grad(shape)), _CHEAP),
    domain=domain_of(2, "target", "signs"),
)


def _labelled(shape: Shape, **keywords: Any) -> Call:
    """Return a case of logits of [batch, classes, ...], and a class for each of their other positions."""
    return args(T(shape), T([shape[0], *shape[2:]], "i64"), **keywords)


def _class_domain(input: Values, weight_position: int = 2) -> Callable[[Call], dict[Any, Values]]:
    """Return the domain of a classification loss.

    Its target holds the numbers of classes or, if it is not of integers, their probabilities.
    """

    def domain(call: Call) -> dict[Any, Values]:
        shape = argument(call, 0, "input").shape
        dtype = argument(call, 1, "target").dtype
        is_index = dtype is not None and dtype_of(dtype).kind in ("int", "uint")
        target = (0, shape[min(1, len(shape) - 1)]) if is_index else "probabilities"
        return _input_and_target(target, input) | domain_of(weight_position, "weight", POSITIVE)

    return domain


_loss.op(
    "cross_entropy",
    sized(_labelled, _CLASSES).plus(
        _labelled(_IMAGENET, label_smoothing=0.1), args(T(_IMAGENET), without_grad(_IMAGENET))
    ),
    domain=_class_domain(WIDE),
)
_loss.op("nll_loss", sized(_labelled, _CLASSES), domain=_class_domain((-8, 0)))
_loss.op("multi_margin_loss", sized(_labelled, _CHEAP), domain=_class_domain(WIDE, weight_position=4))


@generator
def label_lists(noise: Tensor) -> Tensor:
    """Return rows that each name a few distinct classes, and are padded with -1."""
    labels = torch.full(noise.shape, -1)
    count = min(_LABELS_A_SAMPLE, noise.shape[-1])
    labels[..., :count] = noise.topk(count).indices
    return labels


_loss.op(
    "multilabel_margin_loss",
    sized(lambda shape: args(T(shape), T(shape, "i64")), Sizes(SMALL, (TINY, (128, 80), MEDIUM), (BEYOND_CACHE,))),
    domain=_input_and_target("label_lists"),
)


def _classifier(shape: Shape) -> Call:
    """Return a case of `linear_cross_entropy`, from (tokens, width, classes)."""
    tokens, width, classes = shape
    return args(T([tokens, width]), T([classes, width]), T([tokens], "i64"))


def _logits(call: Call) -> int:
    """Return how many logits a linear layer with its loss computes."""
    return math.prod(shape_of(call)[:-1]) * shape_of(call, 1, "linear_weight")[0]


def _classifier_flops(call: Call) -> int:
    return 2 * _logits(call) * shape_of(call)[-1]


def _training_bytes(call: Call) -> int:
    """Return the size of the gradients, and of three copies of the logits unless those are made in chunks."""
    logits = 0 if call.kwargs.get("chunked") else 3 * _logits(call)
    return (elements(call) + elements(call, 1, "linear_weight") + logits) * element_bytes(call)


def _without_linear_cross_entropy(device_type: str) -> str | None:
    """Return why `linear_cross_entropy` cannot run, or None if it can."""
    return (
        None
        if hasattr(torch.nn, "LinearCrossEntropyOptions")
        else f"torch {torch.__version__} has no linear_cross_entropy"
    )


_CLASSIFIERS = Sizes((16, 32, 64), ((16, 32, 64), (32, 768, 1000), (32, 128, 8192)), ((8192, 768, 50257),))
_classifiers = Category(
    "loss",
    domain=lambda call: (
        domain_of(1, "linear_weight", WEIGHTS)
        | domain_of(2, "target", (0, argument(call, 1, "linear_weight").shape[0]))
        | {"weight": POSITIVE}
    ),
)
_classifiers.op("linear_cross_entropy", sized(_classifier, _CLASSIFIERS))


def _plain_and_chunked(*shapes: Shape) -> list[Call]:
    return [args(*_classifier(shape).args, chunked=chunked) for shape in shapes for chunked in (True, False)]


@_classifiers.composite(
    Cases(
        _plain_and_chunked(_CLASSIFIERS.quick)[:1],
        _plain_and_chunked((32, 128, 2048)),
        _plain_and_chunked(*_CLASSIFIERS.large),
    ),
    setup=True,
    backward=False,
    unavailable=_without_linear_cross_entropy,
    flops=lambda call: 3 * _classifier_flops(call),
    memory=_training_bytes,
)
def linear_cross_entropy_with_grads(
    input: Tensor, linear_weight: Tensor, target: Tensor, chunked: bool = False
) -> Callable[[], tuple[Tensor, ...]]:
    """Set up a linear layer's loss and both of its gradients, as one call.

    The chunked form never holds all logits, and computes the gradients during forward. Neither pass by itself can
    therefore be set against the plain form's.
    """
    options = torch.nn.LinearCrossEntropyOptions() if chunked else None
    leaves = [tensor.detach().requires_grad_() for tensor in (input, linear_weight)]

    def loss_and_gradients() -> tuple[Tensor, ...]:
        with torch.inference_mode(False), torch.enable_grad():
            loss = torch.nn.functional.linear_cross_entropy(leaves[0], leaves[1], target, options=options)
            return loss.detach(), *torch.autograd.grad(loss, leaves)

    return loss_and_gradients


def _transcripts(shape: Shape) -> Call:
    """Return a case of `ctc_loss`, from (steps, batch, symbols, length of a transcript)."""
    steps, batch, symbols, length = shape
    return args(T([steps, batch, symbols]), T([batch, length], "i64"), T([batch], "i64"), T([batch], "i64"))


def _ctc_domain(call: Call) -> dict[Any, Values]:
    """Return the domain in which each transcript can be aligned with its steps, so that the loss is finite.

    Symbol 0 is the blank. Repeats need one between them, so a transcript takes at most half of the steps.
    """
    shape = argument(call, 0, "log_probs").shape
    longest = max(min(argument(call, 1, "targets").shape[-1], shape[0] // 2), 1)
    return (
        domain_of(0, "log_probs", "log_probabilities")
        | domain_of(1, "targets", (1, shape[-1]))
        | domain_of(2, "input_lengths", (shape[0], shape[0] + 1))
        | domain_of(3, "target_lengths", ((longest + 1) // 2, longest + 1))
    )


_loss.op(
    "ctc_loss",
    sized(
        _transcripts, Sizes((16, 2, 8, 4), ((16, 2, 8, 4), (50, 8, 37, 10), (200, 2, 32, 50)), ((1000, 128, 32, 200),))
    ),
    domain=_ctc_domain,
)

_loss.op(
    "cosine_embedding_loss",
    sized(lambda shape: args(T(shape), T(shape), without_grad(shape[:1])), _EMBEDDINGS),
    domain=domain_of(2, "target", "signs"),
)
_loss.op("triplet_margin_loss triplet_margin_with_distance_loss", tensors(3, sizes=_EMBEDDINGS))
_loss.op("cosine_similarity pairwise_distance", tensors(2, sizes=_EMBEDDINGS))
_loss.op("pdist", tensors(sizes=Sizes((16, 16), (TINY, (128, 128)), ((2048, 512),))).plus(args(T([128, 128]), p=1)))

run_loss_operators_benchmarks = category_runner("loss")
