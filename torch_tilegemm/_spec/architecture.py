"""A GPU architecture, and the limits that its tiles must keep."""

from __future__ import annotations

from dataclasses import dataclass

from .document import Value

# The sets of matrix instructions that an atom or a family can ask for.
_INSTRUCTIONS = {
    "cuda": ("mma", "mma_sm90", "wgmma"),
    "hip": ("mfma", "mfma_gfx90a", "mfma_gfx942", "mfma_gfx950", "wmma_gfx11", "wmma_gfx12"),
}
_KEYS = ("target", "shared_bytes", "wave_size", "banks", "instructions", "flushes_subnormals")
_OLDEST_CUDA = 80  # The first with cp.async and bfloat16.


@dataclass(frozen=True)
class Architecture:
    name: str  # "sm_90", "gfx942"
    vendor: str  # "cuda" or "hip"
    target: str  # What the compiler is asked for: "90a", "gfx942".
    shared_bytes: int  # The most that one block can have.
    wave_size: int
    banks: int  # Of shared memory, each 4 bytes wide.
    instructions: tuple[str, ...]
    flushes_subnormals: bool  # In its 16-bit matrix instructions.

    @classmethod
    def read(cls, key: Value, value: Value) -> Architecture:
        name = key.matching(
            r"sm_[1-9][0-9]{1,2}|gfx[1-9][0-9a-f]{2,3}", "a name like sm_90 or gfx942"
        )
        value.allow_keys(_KEYS)
        vendor, target = ("cuda", name[3:]) if name.startswith("sm_") else ("hip", name)
        if vendor == "cuda" and int(target) < _OLDEST_CUDA:
            key.fail(f"{name} is too old: the kernels need sm_{_OLDEST_CUDA} or later")
        if given := value.get("target"):
            target = given.choice("target", [target, target + "a"] if vendor == "cuda" else [name])

        listed = value.get("instructions")
        instructions = tuple(
            item.choice("instruction set", _INSTRUCTIONS[vendor])
            for item in (listed.items() if listed else [])
        )
        if "wgmma" in instructions and target != "90a":
            value["instructions"].fail("wgmma exists only on sm_90, with `target: 90a`")

        wave_size = 64 if name.startswith("gfx9") else 32
        if value["wave_size"].integer(32, 64) != wave_size:
            value["wave_size"].fail(f"{name} has waves of {wave_size} lanes")
        banks = value.get("banks")
        return cls(
            name=name,
            vendor=vendor,
            target=target,
            shared_bytes=value["shared_bytes"].integer(1024, 1024 * 1024),
            wave_size=wave_size,
            banks=int(banks.choice("bank count", ["32", "64"])) if banks else 32,
            instructions=instructions,
            flushes_subnormals=value.flag("flushes_subnormals"),
        )

    @property
    def device_pass(self) -> str:
        """The preprocessor condition that holds while compiling for this architecture."""
        if self.vendor == "cuda":
            return f"__CUDA_ARCH__ == {self.name[3:]}0"
        return f"defined(__{self.name}__)"
