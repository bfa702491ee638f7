"""For a backend that has job-file keys of its own: it sets `options` to a subclass of `Options`."""

from ckptorch.spec.kinds import (
    COMMA_ADVICE,
    LIST_SCHEMA,
    PATTERNS,
    WORD,
    Key,
    Kind,
    Options,
    choice,
    duration,
    items,
    line,
    table,
    text,
)
from ckptorch.spec.tree import Node

__all__ = [
    "COMMA_ADVICE",
    "LIST_SCHEMA",
    "PATTERNS",
    "WORD",
    "Key",
    "Kind",
    "Node",
    "Options",
    "choice",
    "duration",
    "items",
    "line",
    "table",
    "text",
]
