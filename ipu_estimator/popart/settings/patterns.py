"""PopART's graph optimizations, called patterns. They are stored but unused, as XLA optimizes."""

from collections.abc import Iterable
from typing import Self

from ipu_estimator.popart.enums import Enum


class PatternsLevel(Enum):
    """Which of PopART's graph optimizations a new `Patterns` has enabled."""

    NoPatterns = 0
    Minimal = 1
    Default = 2
    All = 3
    NONE = NoPatterns


class Patterns:
    """Records which of PopART's graph optimizations are enabled. They never change a result.

    Any name is accepted. A name that starts with a capital also works as a boolean attribute.

    >>> patterns = Patterns(["InPlace"]).enablePattern("PreUniRepl", True)
    >>> patterns.InPlace, patterns.isPatternEnabled("PreUniRepl"), patterns.MatMulOp
    (True, True, False)

    Args:
        level: `Default` and `All` enable every pattern. A list here is treated as `patterns`.
        patterns: The names of the only patterns to enable.
    """

    def __init__(
        self,
        level: PatternsLevel | Iterable[str] = PatternsLevel.Default,
        *,
        patterns: Iterable[str] | None = None,
    ) -> None:
        chosen = level if patterns is None else patterns
        if isinstance(chosen, str) or not isinstance(chosen, PatternsLevel | Iterable):
            raise TypeError(f"Patterns takes a PatternsLevel or a list of names, got {chosen!r}.")
        self._enabled = {} if isinstance(chosen, PatternsLevel) else dict.fromkeys(chosen, True)
        self._others = chosen in (PatternsLevel.Default, PatternsLevel.All)

    def isPatternEnabled(self, name: str) -> bool:
        return self._enabled.get(name, self._others)

    def enablePattern(self, name: str, enable: bool) -> Self:
        self._enabled[name] = bool(enable)
        return self

    def enableRuntimeAsserts(self, enable: bool) -> Self:
        return self.enablePattern("RuntimeAsserts", enable)

    def __getattr__(self, name: str) -> bool:
        if not name[:1].isupper():
            raise AttributeError(f"'Patterns' object has no attribute {name!r}")
        return self.isPatternEnabled(name)

    def __setattr__(self, name: str, value: bool) -> None:
        if name[:1].isupper():
            self.enablePattern(name, value)
        elif name.startswith("_"):
            super().__setattr__(name, value)
        else:
            raise AttributeError(
                f"Patterns has no {name!r}. A pattern's name starts with a capital."
            )

    def __repr__(self) -> str:
        return f"<Patterns {self._enabled}, others {'on' if self._others else 'off'}>"
