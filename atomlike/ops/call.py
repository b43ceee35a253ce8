"""The base class of the ops, which calls.py lists."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(eq=False)
class Call:
    writes: ClassVar[tuple[str, ...]] = ("out",)
    name: ClassVar[str]

    def __init_subclass__(cls, name: str = "") -> None:
        """`name` defaults to the class's, in snake case. /server_info and traces show it, so it must stay."""
        cls.name = name or "".join(f"_{c.lower()}" if c.isupper() else c for c in cls.__name__)[1:]

    @property
    def num_rows(self) -> int:
        """T. An op whose first output is not an activation overrides this."""
        return int(getattr(self, self.writes[0]).shape[0])
