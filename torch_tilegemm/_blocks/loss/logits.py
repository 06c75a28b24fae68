"""The output layer's products, a chunk of tokens at a time."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._ops.call import run_into
from ..._ops.operands import wide_type
from ..._ops.quantized_weight import on_lines, values_of
from ..._routing import is_batch_invariant
from ..products import Products, products_for
from ..registration import allocate_if

# Each chunk reads and writes the weight's whole float32 gradient. This many tokens hide that.
_CHUNK_TOKENS = 4096
# With more words, chunks get as short as half of that, so as to hold a quarter of the logits. With
# a frozen weight they get as short as a quarter, which still hides the reading of that.
_FEW_WORDS = 1 << 16
_TILE_ROWS = 256
_ROW_ALIGNMENT = 64
_STORED_RUN = 8  # A kernel stores this many neighbours at once, if they never straddle a row's end.


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    return logits if softcap is None else softcap * torch.tanh(logits * (1 / softcap))


def through_cap(gradient: Tensor, logits: Tensor, softcap: float | None) -> Tensor:
    """Takes the gradient of capped `logits` back to the product."""
    return gradient if softcap is None else gradient * (1 - (logits * (1 / softcap)).square())


def scaled(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    result = values.new_empty(values.shape, dtype=dtype)
    run_into([result], None, None, lambda a, b: a * b, values, scales)
    return result


def row_length(words: int) -> int:
    """Of stored logits."""
    return words + -words % _ROW_ALIGNMENT


def padded_count(words: int) -> int:
    return words + -words % _STORED_RUN


def _padding(x: Tensor, weight: Tensor) -> int:
    """A padded weight is a copy, which for few tokens would outweigh their logits."""
    has_room = len(x) >= 2 * x.shape[1] or is_batch_invariant()
    return padded_count(len(weight)) - len(weight) if has_room and isinstance(weight, Tensor) else 0


def _cast(operand: Any, dtype: torch.dtype) -> Any:
    return operand.to(dtype) if isinstance(operand, Tensor) else operand


def _rows(numbers: Tensor, matrix: Tensor) -> Tensor:
    """PyTorch gathers no float8_e8m0fnu."""
    stored = matrix.view(torch.uint8) if matrix.itemsize == 1 else matrix
    return stored.index_select(0, numbers).view(matrix.dtype)


def _products(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Products:
    words = len(weight) + _padding(x, weight)
    return products_for(x.device, dtype, min(len(x), _CHUNK_TOKENS), words, x.shape[1])


class OutputLayer:
    """If it `stores` chunks, it pads an odd vocabulary with words that reach no result."""

    def __init__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        dtype: torch.dtype,
        softcap: float | None,
        stores: bool,
    ) -> None:
        self.products = _products(x, weight, dtype)
        self.words = weight.shape[0]
        self._padding = _padding(x, weight) if stores or self.products.by_vendor else 0
        self.x, self.weight = x.to(dtype), self.padded(_cast(weight, dtype))
        self.bias = None if bias is None else self.padded(bias)
        self.labels, self.softcap = labels, softcap
        self.wide = wide_type(dtype)
        self.numbers = torch.arange(len(self.weight), dtype=torch.int32, device=x.device)
        self.narrow_labels = labels.int()[:, None]

    def padded(self, per_word: Tensor) -> Tensor:
        if not self._padding:
            return per_word
        return torch.cat([per_word, per_word.new_zeros(self._padding, *per_word.shape[1:])])

    def label_words(self) -> Tensor:
        words = on_lines(self.weight, functools.partial(_rows, self.labels))
        return values_of(words, self.x.dtype)

    def label_logits(self) -> Tensor:
        logits = self.x.new_empty(self.x.shape[0], dtype=self.wide)
        run_into(
            [logits],
            None,
            None,
            lambda token, word: (token * word).sum(-1),
            self.x,
            self.label_words(),
            batch_invariant=is_batch_invariant(),
        )
        return capped(
            logits if self.bias is None else logits + self.bias[self.labels], self.softcap
        )

    def store_product(self, stored: Tensor, tokens: slice) -> None:
        self.products.multiply_into(stored, self.x[tokens], self.weight.T)

    def run(
        self,
        outputs: Sequence[Tensor],
        tokens: slice,
        function: Callable[..., Any],
        *inputs: Tensor | float,
        end: Tensor | None = None,
        product: Tensor | None = None,
    ) -> None:
        """Writes `function(logits, is_apart, *inputs)`. Labels and padding are apart.

        Rows from `end` on are left as they are. It stays on the device, so the host never waits.
        With what `store_product` wrote as its `product`, it multiplies nothing.
        """
        softcap, has_bias = self.softcap, self.bias is not None
        words = self.words if self._padding else None

        def epilogue(product: Tensor, bias: Any, word: Tensor, label: Tensor, *rest: Any) -> Any:
            logits = capped(product + bias if has_bias else product, softcap)
            is_apart = word == label if words is None else (word == label) | (word >= words)
            return function(logits, is_apart, *rest)

        bias = 0.0 if self.bias is None else self.bias
        inputs = bias, self.numbers, self.narrow_labels[tokens], *inputs
        if product is not None:
            run_into(outputs, None, None, epilogue, product, *inputs)
        else:
            ends = None if end is None else end.view(1)
            b = self.weight if end is None else on_lines(self.weight, lambda it: it[None])
            self.products.run_into(outputs, self.x[tokens], b.mT, epilogue, *inputs, ends=ends)

    def chunks(
        self, whole: Tensor | None = None, is_frozen: bool = False
    ) -> Iterator[tuple[slice, Tensor]]:
        """Ranges of tokens, each with room for its logits: its rows of `whole`, if given."""
        tokens, words = self.x.shape[0], self.weight.shape[0]
        # A 4-bit weight is decoded for each chunk.
        shortest = _CHUNK_TOKENS // (4 if is_frozen and isinstance(self.weight, Tensor) else 2)
        for_memory = min(4, tokens // shortest) if words > _FEW_WORDS else 0
        count = max(2, for_memory, -(-tokens // _CHUNK_TOKENS))
        size = max(1, -(-tokens // count))
        size += -size % _TILE_ROWS if size > 4 * _TILE_ROWS else 0
        room = self.x.new_empty(size, row_length(words)) if whole is None else whole
        for begin in range(0, max(1, tokens), size):  # Even no tokens have to zero the gradients.
            rows = slice(begin, begin + size)
            yield rows, room[slice(tokens - begin) if whole is None else rows, :words]

    def add_gradients(
        self, sums: Sequence[Tensor], tokens: slice, gradient: Tensor, scales: Tensor | None = None
    ) -> None:
        """Adds a chunk's share to those of `sums` that are wanted: for x, weight and bias.

        The logits' gradient is `gradient` times a scale for each row. x's is left unscaled. The
        weight's has rows for the padding, since the vendor is slow on odd sizes.
        """
        x_sum, weight_sum, bias_sum = sums
        products, beta = self.products, int(tokens.start > 0)
        words = len(self.weight) if products.by_vendor else self.words
        if x_sum.numel():
            weight = self.weight if words == len(self.weight) else self.weight[:words]
            products.multiply_into(x_sum[tokens], gradient[:, :words], weight)
        if weight_sum.numel():
            x = self.x[tokens] if scales is None else scaled(self.x[tokens], scales, self.x.dtype)
            products.multiply_into(weight_sum[:words], gradient.T[:words], x, beta, True)
        if bias_sum.numel():
            part = torch.empty_like(bias_sum) if beta else bias_sum
            terms = gradient[:, : self.words], 1.0 if scales is None else scales
            run_into([part], None, None, lambda a, b: (a * b).sum(-2), *terms)
            if beta:
                bias_sum += part


def sizes_of(x: Tensor, weight: Tensor, dtype: torch.dtype, needs: Sequence[bool]) -> list[int]:
    """In wide elements: of x's and the weight's summed gradients, and of all the logits'."""
    (tokens, width), words = x.shape, weight.shape[0]
    return [
        tokens * width if needs[0] else 0,
        padded_count(words) * width if needs[1] else 0,
        tokens * (row_length(words) // (wide_type(dtype).itemsize // dtype.itemsize)),
    ]


def gradients_from_all(
    gradient: Tensor, x: Tensor, weight: Tensor, seed: Tensor | None, needs: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    """Those of x and the weight, straight into their types, from that of all the logits."""
    products, gradient = _products(x, weight, gradient.dtype), gradient[:, : len(weight)]

    def product(like: Tensor, a: Tensor, b: Tensor, over_tokens: bool) -> Tensor:
        result = allocate_if(needs[over_tokens], like, like.shape)
        if result.numel() and seed is None:
            products.multiply_into(result, a, _cast(b, a.dtype), 0, over_tokens)
        elif result.numel() and seed is not None:
            products.scaled_into(result, a, _cast(b, a.dtype), seed, over_tokens)
        return result

    return product(x, gradient, weight, False), product(weight, gradient.T, x, True)
