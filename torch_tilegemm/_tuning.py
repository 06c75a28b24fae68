"""What `tune` and `enable(measure=True)` found out, in one file for each GPU and build.

A build writes only its own file, and takes the plans of the other builds' files as well.
"""

import dataclasses
import json
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import filelock
import torch

from ._paths import cache, write_atomically

_FORMAT = 1
_LOCK_SECONDS = 30


@dataclass(frozen=True)
class Winner:
    plan: str
    beats_vendor: bool
    seconds: float


@dataclass
class _Findings:
    winners: dict[str, Winner] = field(default_factory=dict)
    # By torch's version, which brings the vendor's library, and then by kind of product.
    verdicts: dict[str, dict[str, bool]] = field(default_factory=dict)


class _DamagedError(ValueError):
    def __init__(self) -> None:
        super().__init__("it is damaged")


@dataclass(frozen=True)
class TuningFile:
    folder: Path
    gpu: str
    build: str

    @classmethod
    def from_environment(cls, gpu: str, build: str) -> "TuningFile | None":
        chosen = os.environ.get("TILEGEMM_TUNING")
        if chosen == "0":
            return None
        return cls(Path(os.path.expanduser(chosen)) if chosen else cache() / "tuning", gpu, build)

    @property
    def path(self) -> Path:
        return self.folder / f"{self._stem}.{self.build}.json"

    @property
    def _stem(self) -> str:
        return re.sub(r"\W+", "-", self.gpu).strip("-")

    def add(self, key: str, winner: Winner) -> None:
        self._merge({key: winner}, {})

    def add_verdicts(self, verdicts: dict[str, bool]) -> None:
        self._merge({}, verdicts)

    def read(self) -> dict[str, Winner]:
        """The winners of all builds. Of two for one key, the newer file's holds."""
        winners: dict[str, Winner] = {}
        for path in (*self._other_builds(), self.path):
            try:
                winners |= self._load(path).winners
            except (OSError, ValueError) as error:
                warnings.warn(
                    f"torch_tilegemm ignores the tuning results in {path}: {error}. "
                    "Run `python -m torch_tilegemm tune` again, or delete the file.",
                    stacklevel=2,
                )
        return winners

    def read_verdicts(self) -> dict[str, bool]:
        """Only this build's, as they are about its kernels."""
        try:
            return self._load(self.path).verdicts.get(torch.__version__, {})
        except (OSError, ValueError):  # `read` has warned.
            return {}

    def apply(self, device: torch.device) -> None:
        """Hands the winners to the planner, which passes over those that it can't run."""
        for key, winner in self.read().items():
            torch.ops.tilegemm._set_tuned(device, key, winner.plan, winner.beats_vendor)

    def _other_builds(self) -> Iterator[Path]:
        """The oldest first."""
        times = {}
        for path in self.folder.glob(f"{self._stem}.*.json"):
            try:
                times[path] = path.stat().st_mtime_ns
            except OSError:  # Reading it will say why.
                times[path] = 0
        return (path for path in sorted(times, key=times.__getitem__) if path != self.path)

    def _merge(self, winners: dict[str, Winner], verdicts: dict[str, bool]) -> None:
        """Raises, and leaves the file alone, if what is in it can't be read just now."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.folder / "lock", _LOCK_SECONDS):  # Other runs add too.
            try:
                findings = self._load(self.path)
            except _DamagedError:
                self.path.rename(self.path.with_suffix(f".{os.urandom(4).hex()}.damaged"))
                findings = _Findings()
            except ValueError as error:
                raise ValueError(f"{self.path}: can't be added to, since {error}") from None
            findings.winners |= winners
            if verdicts:
                findings.verdicts.setdefault(str(torch.__version__), {}).update(verdicts)
            document = {"format": _FORMAT, "gpu": self.gpu, "build": self.build}
            content = json.dumps(document | dataclasses.asdict(findings), indent=1)
            write_atomically(self.path, content.encode())

    def _load(self, path: Path) -> _Findings:
        try:
            document = json.loads(path.read_bytes())
        except FileNotFoundError:
            return _Findings()
        except (ValueError, RecursionError):
            raise _DamagedError from None
        try:
            if document["format"] != _FORMAT:
                raise ValueError(f"it has format {document['format']}, not {_FORMAT}")
            if document["gpu"] != self.gpu:
                raise ValueError("it is for another GPU")
            winners = {key: Winner(**fields) for key, fields in document["winners"].items()}
            verdicts = document.get("verdicts", {})
            answers = [answer for kinds in verdicts.values() for answer in kinds.values()]
        except (KeyError, TypeError, AttributeError):
            raise _DamagedError from None
        texts = [*winners, *(it.plan for it in winners.values())]
        texts += [kind for kinds in verdicts.values() for kind in kinds]
        answers += [it.beats_vendor for it in winners.values()]
        if not all(isinstance(text, str) and text and text.isascii() for text in texts):
            raise _DamagedError
        if not all(isinstance(answer, bool) for answer in answers):
            raise _DamagedError
        return _Findings(winners, verdicts)
