"""What a conversion gives."""

import json
import math
from pathlib import Path
from typing import Any, TypeAlias

import attrs

Names: TypeAlias = dict[str, str]


@attrs.frozen
class Conversion:
    """A converted model, and how close it came to its source."""

    target: Path = attrs.field(converter=Path)
    differences: dict[str, float]
    """Each output's largest absolute difference."""
    checked_on: str
    """What the two were compared on, in words."""
    inputs: Names
    """What each input is called in the result. That is its own name, unless the format forbids it."""
    outputs: Names
    metadata: dict[str, Any] = attrs.field(factory=dict, repr=False)
    """The source's."""
    unchecked: str = ""
    """Why the two could not be compared, if they were not."""
    sealed: bool = False

    @property
    def difference(self) -> float:
        """The largest absolute difference in any output, or NaN if they were not compared."""
        return math.nan if self.unchecked else max(self.differences.values(), default=0.0)

    def __str__(self) -> str:
        renamed = [f"{old} is now called {new}" for old, new in (self.inputs | self.outputs).items() if old != new]
        summary = f"the largest difference from the source is {self.difference:.3g}, on {self.checked_on}"
        if self.unchecked:
            summary = f"it was not compared with the source, as {self.unchecked}"
        return "; ".join(
            [f"wrote {self.target}: {summary}", *renamed, *["it is sealed with the source's key"] * self.sealed]
        )

    def to_json(self) -> str:
        return json.dumps(
            attrs.asdict(self) | {"difference": None if self.unchecked else self.difference}, indent=2, default=str
        )
