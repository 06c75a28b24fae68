"""Tile distributions: which wave, lane and register holds each element of a tile.

The spec names patterns, which may leave extents and strides open. Fitting a pattern to a tile gives
a Distribution, the twin of the C++ type in csrc/tile/distribution.h.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from .document import Value

OWNERS = ("thread", "wave", "lane", "register")
_VECTOR = "vector"  # A register factor as wide as one access.


class Impossible(ValueError):
    """Why a tile can't work. The loader adds the file, the line and the tile's name."""


def require(condition: object, cause: str) -> None:
    if not condition:
        raise Impossible(cause)


@dataclass(frozen=True)
class Factor:
    """One digit of a coordinate: (the owner's index / stride) % extent."""

    owner: str
    extent: int
    stride: int


def axis_cpp(factors: tuple[Factor, ...]) -> str:
    return f"Axis<{', '.join(f'{f.owner.title()}<{f.extent}, {f.stride}>' for f in factors)}>"


@dataclass(frozen=True)
class Distribution:
    rows: tuple[Factor, ...]  # Outermost first.
    columns: tuple[Factor, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(f.extent for f in self.rows), math.prod(f.extent for f in self.columns)

    def count(self, owner: str) -> int:
        """How many threads, waves, lanes or registers the owner's factors tell apart."""
        return math.prod(f.extent for f in self.rows + self.columns if f.owner == owner)

    @property
    def vector(self) -> int:
        """How many consecutive registers hold consecutive columns."""
        last = self.columns[-1] if self.columns else None
        return last.extent if last and (last.owner, last.stride) == ("register", 1) else 1

    def element(self, thread: int, register: int, wave_size: int) -> tuple[int, int]:
        wave, lane = divmod(thread, wave_size)
        index = {"thread": thread, "wave": wave, "lane": lane, "register": register}

        def coordinate(factors: tuple[Factor, ...]) -> int:
            position = 0
            for f in factors:
                position = position * f.extent + index[f.owner] // f.stride % f.extent
            return position

        return coordinate(self.rows), coordinate(self.columns)

    def repeated(self, shape: tuple[int, int]) -> Distribution:
        """Covers a larger tile with copies of this one, in further registers."""
        down, across = (whole // part for whole, part in zip(shape, self.shape, strict=True))
        registers = self.count("register")
        rows = (Factor("register", down, registers * across),) * (down > 1)
        columns = (Factor("register", across, registers),) * (across > 1)
        return Distribution(rows + self.rows, columns + self.columns)

    def cpp(self) -> str:
        return f"Distribution<{axis_cpp(self.rows)}, {axis_cpp(self.columns)}>"

    def __str__(self) -> str:
        def axis(factors: tuple[Factor, ...]) -> str:
            return " x ".join(f"{f.owner} {f.extent}/{f.stride}" for f in factors) or "1"

        return f"rows: {axis(self.rows)}; columns: {axis(self.columns)}"


@dataclass(frozen=True)
class _OpenFactor:
    owner: str
    extent: int | None = None
    stride: int | None = None


@dataclass(frozen=True)
class Pattern:
    """A distribution as the spec names it."""

    name: str
    rows: tuple[_OpenFactor, ...]
    columns: tuple[_OpenFactor, ...]

    @classmethod
    def read(cls, name: str, value: Value) -> Pattern:
        value.allow_keys(("rows", "columns"))
        rows, columns = (tuple(map(_read_factor, value[a].items())) for a in ("rows", "columns"))
        if len(rows + columns) > 16:
            value.fail("a distribution has at most 16 factors")
        if any(factor.owner == _VECTOR for factor in rows + columns[:-1]):
            value.fail("only the last factor of the columns can be a vector")
        pattern = cls(name, rows, columns)
        if "thread" in pattern.owners and pattern.owners & {"wave", "lane"}:
            value.fail("a distribution has thread factors, or wave and lane factors, but not both")
        return pattern

    @property
    def owners(self) -> set[str]:
        return {factor.owner for factor in self.rows + self.columns}

    def fit(self, shape: tuple[int, int], *, waves: int, lanes: int, vector: int) -> Distribution:
        """Closes the open extents and strides for a tile of `shape`.

        Columns come before rows, and inner factors before outer ones. An open vector, lane, wave or
        thread factor takes as much as it can, in that order, and a register factor the rest.
        """
        factors = (self.rows + self.columns)[::-1]
        axes = [1] * len(self.columns) + [0] * len(self.rows)
        owners = ["register" if f.owner == _VECTOR else f.owner for f in factors]
        problem = f"the distribution {self.name} does not fit {shape[0]} x {shape[1]} elements"

        extents = [1] * len(factors)
        left = list(shape)
        limits = {"lane": lanes, "wave": waves, "thread": waves * lanes}
        supply = {_VECTOR: vector, **limits, "register": math.prod(shape)}
        turns = sorted(
            range(len(factors)),
            key=lambda i: (factors[i].extent is None, list(supply).index(factors[i].owner)),
        )
        for i in turns:
            owner, axis = factors[i].owner, axes[i]
            extents[i] = factors[i].extent or math.gcd(left[axis], supply[owner])
            require(
                left[axis] % extents[i] == 0 and supply[owner] % extents[i] == 0,
                f"{problem}: no room for a {owner} factor of {extents[i]}",
            )
            left[axis] //= extents[i]
            supply[owner] //= extents[i]
        require(left == [1, 1], f"{problem}: it needs a register factor on each axis")

        strides = [f.stride or 0 for f in factors]
        for owner in OWNERS:
            mine = [i for i, o in enumerate(owners) if o == owner and extents[i] > 1]
            for i in mine:
                strides[i] = strides[i] or _lowest_free(
                    extents[i], [(strides[j], extents[j]) for j in mine if strides[j]]
                )
            span = 1
            for i in sorted(mine, key=strides.__getitem__):
                require(strides[i] % span == 0, f"{problem}: two {owner} factors overlap")
                span = strides[i] * extents[i]
            limit = limits.get(owner, math.prod(extents[i] for i in mine))
            require(limit % span == 0, f"{problem}: its {owner} strides reach past {limit}")

        def closed(axis: int) -> tuple[Factor, ...]:
            kept = [i for i in range(len(factors)) if axes[i] == axis and extents[i] > 1]
            return tuple(Factor(owners[i], extents[i], strides[i]) for i in reversed(kept))

        return Distribution(closed(0), closed(1))


def _lowest_free(extent: int, taken: list[tuple[int, int]]) -> int:
    """The least stride at which a digit of `extent` overlaps no (stride, extent) taken."""
    stride = 1
    for other_stride, other_extent in sorted(taken):
        if stride * extent <= other_stride:
            break
        stride = other_stride * other_extent
    return stride


def _read_factor(value: Value) -> _OpenFactor:
    """Reads `lane`, `{lane: 16}` or `{lane: 16, stride: 1}`."""
    kinds = (*OWNERS, _VECTOR)
    if not value.is_mapping:
        return _OpenFactor(value.choice("factor", kinds))
    value.allow_keys((*kinds, "stride"))
    named = [kind for kind in kinds if value.get(kind)]
    if len(named) != 1:
        value.fail(f"a factor has exactly one of the keys {', '.join(kinds)}")
    stride = value.get("stride")
    extent = value[named[0]].integer(1, 1024)
    return _OpenFactor(named[0], extent, stride.integer(1, 1024) if stride else None)
