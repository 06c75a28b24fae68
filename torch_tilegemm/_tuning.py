"""The plans that `tune` found fastest, in one file for each GPU and build."""

import dataclasses
import json
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import filelock
import torch

from ._paths import cache, write_atomically

_FORMAT = 1


@dataclass(frozen=True)
class Winner:
    plan: str
    beats_vendor: bool
    seconds: float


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
        return cls(Path(chosen).expanduser() if chosen else cache() / "tuning", gpu, build)

    @property
    def path(self) -> Path:
        return self.folder / f"{self._stem}.{self.build}.json"

    @property
    def _stem(self) -> str:
        return re.sub(r"\W+", "-", self.gpu).strip("-")

    def add(self, key: str, winner: Winner) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.folder / "lock"):  # Another run may be tuning other shapes.
            winners = {k: dataclasses.asdict(v) for k, v in (self.read() | {key: winner}).items()}
            document = {"format": _FORMAT, "gpu": self.gpu, "build": self.build, "winners": winners}
            write_atomically(self.path, json.dumps(document, indent=1).encode())

    def read(self) -> dict[str, Winner]:
        try:
            return self._parse(self.path.read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, RecursionError) as error:
            _warn(self.path, str(error))
        except (KeyError, TypeError, AttributeError):
            _warn(self.path, "it is damaged")
        return {}

    def apply(self, device: torch.device) -> None:
        """Hands the winners to the planner. No fault of the file stops a product."""
        if not os.path.exists(self.path):
            if stale := sorted(self.folder.glob(f"{self._stem}.*.json")):
                _warn(stale[-1], "it is for another build of the kernels")
            return
        for key, winner in self.read().items():
            try:
                torch.ops.tilegemm._set_tuned(device, key, winner.plan, winner.beats_vendor)
            except RuntimeError as error:
                torch.ops.tilegemm._set_tuned(device, "", "", False)
                _warn(self.path, str(error).splitlines()[0])
                return

    def _parse(self, content: bytes) -> dict[str, Winner]:
        try:
            document = json.loads(content)
        except ValueError:
            raise ValueError("it is damaged") from None
        if document["format"] != _FORMAT:
            raise ValueError(f"it has format {document['format']}, not {_FORMAT}")
        if (document["gpu"], document["build"]) != (self.gpu, self.build):
            raise ValueError("it is for another GPU or another build of the kernels")
        winners = {key: Winner(**fields) for key, fields in document["winners"].items()}
        for key, winner in winners.items():
            if not (key and isinstance(winner.plan, str) and isinstance(winner.beats_vendor, bool)):
                raise ValueError("it is damaged")
        return winners


def _warn(path: Path, reason: str) -> None:
    warnings.warn(
        f"torch_tilegemm ignores the tuning results in {path}: {reason}. "
        "Run `python -m torch_tilegemm tune` again, or delete the file.",
        stacklevel=3,
    )
