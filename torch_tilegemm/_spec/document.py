"""Reads YAML into values that remember their line, and refuses files built to exhaust us.

Text leaves this module only as a number, one of the caller's choices or a plain lower-case name,
so nothing in a spec can reach generated C++, a command or an SVG unchecked.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import yaml

MAX_BYTES = 256 * 1024
MAX_DEPTH = 12
MAX_VALUES = 20_000  # With aliases expanded.

_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")
_MAX_NAME_LENGTH = 64
_MERGE_KEY = "<<"


class SpecError(ValueError):
    """A spec, or a choice from one, that can't be used. Reads "file:line: cause"."""

    def __init__(self, path: Path, line: int | None, cause: str) -> None:
        super().__init__(path, line, cause)
        self.path, self.line, self.cause = path, line, cause

    def __str__(self) -> str:
        where = f"{self.path}:{self.line}" if self.line else self.path
        return f"{where}: {self.cause}"


def quote(text: str) -> str:
    """Shortens and escapes text for a message."""
    return ascii(text if len(text) <= 70 else text[:67] + "...")


def unknown(kind: str, text: str, known: Collection[str]) -> str:
    """The message for a word that is not among the known ones."""
    close = difflib.get_close_matches(text[:_MAX_NAME_LENGTH], known, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return f"unknown {kind} {quote(text)}.{hint} Known: {', '.join(known) or 'none'}"


@dataclass(frozen=True)
class Value:
    """A scalar, list or mapping. Scalars and keys are folded to lower case."""

    path: Path
    line: int
    content: str | list[Value] | dict[str, tuple[Value, Value]]
    size: int = 1

    def fail(self, cause: str) -> NoReturn:
        raise SpecError(self.path, self.line, cause)

    def _expected(self, what: str) -> NoReturn:
        if isinstance(self.content, str):
            found = quote(self.content) if self.content else "nothing"
        else:
            found = f"a list of {len(self.content)}" if self.is_list else "a mapping"
        self.fail(f"expected {what}, found {found}")

    @property
    def is_list(self) -> bool:
        return isinstance(self.content, list)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.content, dict)

    def matching(self, pattern: str | re.Pattern[str], what: str) -> str:
        text = self.content
        if isinstance(text, str) and len(text) <= _MAX_NAME_LENGTH and re.fullmatch(pattern, text):
            return text
        self._expected(what)

    def name(self) -> str:
        rule = f"up to {_MAX_NAME_LENGTH} letters, digits and single underscores, a letter first"
        return self.matching(_NAME, f"a name ({rule})")

    def integer(self, least: int, most: int) -> int:
        # No leading zero: YAML 1.1 reads 010 as eight, and YAML 1.2 as ten.
        what = f"a whole number from {least} to {most}"
        number = int(self.matching(r"0|[1-9][0-9]*(_[0-9]+)*", what))
        if not least <= number <= most:
            self._expected(what)
        return number

    def integers(self, axes: str, most: int = 1024) -> tuple[int, ...]:
        """Reads a shape, such as [m, n, k] for the axes "mnk"."""
        if not isinstance(self.content, list) or len(self.content) != len(axes):
            self._expected(f"a list [{', '.join(axes)}]")
        return tuple(item.integer(1, most) for item in self.content)

    def choice(self, kind: str, known: Collection[str]) -> str:
        if not isinstance(self.content, str) or not self.content:
            self._expected(f"one of {', '.join(known)}")
        if self.content not in known:
            self.fail(unknown(kind, self.content, known))
        return self.content

    def flag(self, key: str) -> bool:
        """Reads a key that defaults to false."""
        value = self.get(key)
        if value is None:
            return False
        return value.matching("true|false|yes|no", "true or false") in ("true", "yes")

    def items(self) -> list[Value]:
        """Reads a list that is not empty. A lone scalar is a list of one."""
        if not self.content or isinstance(self.content, dict):
            self._expected("a list that is not empty")
        return self.content if isinstance(self.content, list) else [self]

    def entries(self) -> list[tuple[Value, Value]]:
        """Reads a mapping's keys and values."""
        if not isinstance(self.content, dict):
            self._expected("a mapping of keys to values")
        return list(self.content.values())

    def get(self, key: str) -> Value | None:
        return next((value for name, value in self.entries() if name.content == key), None)

    def __getitem__(self, key: str) -> Value:
        return self.get(key) or self.fail(f"the key {quote(key)} is missing")

    def allow_keys(self, known: Collection[str]) -> None:
        for key, _ in self.entries():
            key.choice("key", known)


class _Builder:
    """Builds values from the parser's events, so that the limits apply before the work is done."""

    def __init__(self, path: Path, events: Iterator[yaml.Event]) -> None:
        self.path = path
        self.events = events
        self.anchors: dict[str, Value] = {}
        self.count = 0

    def _here(self, event: yaml.Event) -> Value:
        return Value(self.path, event.start_mark.line + 1 if event.start_mark else 1, "")

    def document(self) -> Value:
        found = []
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                found.append(self.value(event, 1))
                if len(found) > 1:
                    found[1].fail("a spec is one YAML document, and a second starts here")
        return found[0] if found else Value(self.path, 1, "").fail("the file holds no spec")

    def value(self, event: yaml.NodeEvent, depth: int) -> Value:
        here = self._here(event)
        if depth > MAX_DEPTH:
            here.fail(f"nested more than {MAX_DEPTH} deep")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                here.fail(f"the alias {quote(str(event.anchor))} has no finished anchor before it")
            self._spend(here, self.anchors[event.anchor].size)
            return self.anchors[event.anchor]
        if getattr(event, "tag", None):
            here.fail("a spec has no YAML tags; remove the word that starts with '!'")

        before = self.count
        self._spend(here, 1)
        if isinstance(event, yaml.ScalarEvent):
            value = Value(self.path, here.line, event.value.strip().lower())
        else:
            children = []
            while isinstance(child := next(self.events), yaml.NodeEvent):
                children.append(self.value(child, depth + 1))
            is_list = isinstance(event, yaml.SequenceStartEvent)
            content = children if is_list else _mapping(children)
            value = Value(self.path, here.line, content, self.count - before)
        if event.anchor:
            self.anchors[event.anchor] = value
        return value

    def _spend(self, here: Value, values: int) -> None:
        self.count += values
        if self.count > MAX_VALUES:
            here.fail(f"more than {MAX_VALUES} values, counting each use of an alias")


def _mapping(children: list[Value]) -> dict[str, tuple[Value, Value]]:
    entries: dict[str, tuple[Value, Value]] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        if not isinstance(key.content, str):
            key.fail("a key must be a word, not a list or a mapping")
        if key.content in entries:
            first = entries[key.content][0].line
            key.fail(f"the key {quote(key.content)} is repeated; it is first on line {first}")
        entries[key.content] = key, value
    if _MERGE_KEY in entries:
        _, merged = entries.pop(_MERGE_KEY)
        for base in merged.items() if merged.is_list else [merged]:
            for key, value in base.entries():
                entries.setdefault(str(key.content), (key, value))
    return entries


def read_document(path: Path) -> Value:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SpecError(path, None, f"can't be read: {error.strerror}") from None
    return parse_document(data, path)


def _events(data: bytes, path: Path) -> Iterator[yaml.Event]:
    parser: Any = yaml.BaseLoader(data)
    try:
        while parser.check_event():
            yield parser.get_event()
    except (ValueError, OverflowError):  # PyYAML hands these to chr() and int() unchecked.
        cause = "not valid YAML: an escape or a directive has a number that is too large"
        raise SpecError(path, parser.line + 1, cause) from None


def parse_document(data: bytes, path: Path) -> Value:
    """`path` is what messages call the source."""
    if len(data) > MAX_BYTES:
        raise SpecError(path, None, f"larger than the limit of {MAX_BYTES // 1024} KiB")
    try:
        return _Builder(path, _events(data, path)).document()
    except yaml.MarkedYAMLError as error:
        cause = f"not valid YAML: {error.problem}"
        if error.context and error.context_mark:
            cause += f", {error.context} from line {error.context_mark.line + 1}"
        before, no_break_space, _ = data.partition("\N{NO-BREAK SPACE}".encode())
        if no_break_space:  # Comes with text pasted from a web page, and looks like a space.
            cause += f" (line {len((before + b'.').splitlines())} has a no-break space)"
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise SpecError(path, line, cause) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise SpecError(path, line, f"not plain text ({error.reason}); save it as UTF-8") from None
