"""The options that all rules share."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, Literal

from nmlr import _validate


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Options:
    """Documented in `nmlr.control`."""

    every: int | None = None
    heldout_fn: Callable[..., Any] | None = None
    axis_name: Hashable | None = None
    mode: Literal["min", "max"] = "min"
    min_scale: float = 1e-6
    warmup: int | None = None
    model_state: Any = None
    snapshot: Literal["full", "params"] = "full"
    offload: bool = False

    def __post_init__(self) -> None:
        if self.every is not None:
            _validate.integer("every", self.every, 1)
        if self.warmup is not None:
            _validate.integer("warmup", self.warmup, 0)
        if not (self.heldout_fn is None or callable(self.heldout_fn)):
            raise ValueError(f"`heldout_fn` must be a function, got {self.heldout_fn!r}.")
        _validate.choice("mode", self.mode, ("min", "max"))
        _validate.number("min_scale", self.min_scale, below=1)
        _validate.choice("snapshot", self.snapshot, ("full", "params"))
        _validate.choice("offload", self.offload, (False, True))

    @property
    def sign(self) -> int:
        """Turns a held-out value into a loss."""
        return 1 if self.mode == "min" else -1


def parse(options: dict[str, Any]) -> Options:
    names = [field.name for field in dataclasses.fields(Options)]
    if unknown := [name for name in options if name not in names]:
        raise TypeError(f"Unknown options {unknown}; beside the rule's own, there are {names}.")
    return Options(**options)
