"""A call's operands, as the terms of a sum: from the caller's arguments to the op's, and back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .quantized_weight import QuantizedWeight, put_together, taken_apart

MAX_TERMS = 8

Right = Tensor | QuantizedWeight
Lefts = Tensor | Sequence[Tensor]
Rights = Right | Sequence[Right] | Sequence[Sequence[Right]]


class Term(NamedTuple):
    a: Tensor
    b: list[Any]
    """One `Right`, or a pair."""


def terms_of(a: Any, b: Any) -> list[Term]:
    """Takes `fused_gemm`'s arguments."""
    if isinstance(a, Tensor):
        rights = [*b] if _is_list(b) and len(b) == 2 else [b]
        if not all(map(_is_right, rights)):
            raise TypeError(f"b is a {type(b).__name__}, but must be a tensor or a pair of tensors")
        return [Term(a, rights)]
    if not _is_list(a):
        raise TypeError(f"a is a {type(a).__name__}, but must be a tensor, or a tuple of them")
    if not 0 < len(a) <= MAX_TERMS:
        raise RuntimeError(f"a has {len(a)} terms, but a sum takes from 1 to {MAX_TERMS}")
    sums = b if _is_list(b) and len(b) == 2 and all(map(_is_list, b)) else [b]
    for each in sums:
        if not _is_list(each):
            raise TypeError(f"b is a {type(each).__name__}, but must be a tuple of terms, as a is")
        if len(each) != len(a):
            raise RuntimeError(f"b has {len(each)} terms, but must have {len(a)}, as a has")
    terms = [Term(left, [each[index] for each in sums]) for index, left in enumerate(a)]
    for index, (left, rights) in enumerate(terms):
        if not isinstance(left, Tensor) or not all(map(_is_right, rights)):
            found = " and ".join([type(it).__name__ for it in (left, *rights)])
            raise TypeError(f"term {index} has {found}, but must have tensors")
        if len(terms) > 1 and min([it.dim() for it in (left, *rights)]) < 2:
            raise RuntimeError(f"term {index} has a vector, but the terms of a sum are matrices")
    return terms


def as_arguments(terms: Sequence[Term]) -> tuple[Tensor | None, list[Tensor], dict[str, Any]]:
    """The op's `a` and `b`, and its keywords for the rest."""
    if not terms:
        return None, [], {}
    first, count = terms[0], len(terms[0].b)
    rights, encodings, decoding = taken_apart([it for term in terms for it in term.b])
    keywords: dict[str, Any] = {"encodings": encodings, "decoding": decoding} if encodings else {}
    if len(terms) > 1:
        keywords["terms"] = [
            it
            for index in range(1, len(terms))
            for it in (terms[index].a, *rights[index * count : (index + 1) * count])
        ]
    return first.a, rights[:count], keywords


def from_arguments(
    a: Tensor | None,
    b: Sequence[Tensor],
    terms: Sequence[Tensor] | None = None,
    encodings: str | None = None,
    decoding: Sequence[Tensor] | None = None,
) -> list[Term]:
    return in_terms([] if a is None else [a, *b, *(terms or ())], len(b), encodings, decoding)


def in_terms(
    operands: Sequence[Any],
    products: int,
    encodings: str | None = None,
    decoding: Sequence[Tensor] | None = None,
) -> list[Term]:
    """From a flat list: each term's `a`, and then its `b`."""
    each = 1 + products
    stored = [it for place, it in enumerate(operands) if place % each]
    rights = iter(put_together(stored, encodings, decoding))
    return [Term(a, [next(rights) for _ in range(products)]) for a in operands[::each]]


def _is_list(value: object) -> bool:
    return isinstance(value, (tuple, list))


def _is_right(value: object) -> bool:
    return isinstance(value, (Tensor, QuantizedWeight))
