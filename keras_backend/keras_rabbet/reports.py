"""Tables that print in a terminal and render in a notebook."""

import html
from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def _printable(text: str) -> str:
    """A layer's name may hold line breaks and terminal codes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class Report:
    """Tables and lines of text, in order."""

    def __init__(self, parts: Sequence[Table | str]) -> None:
        self._parts = parts

    def __repr__(self) -> str:
        lines = []
        for part in self._parts:
            if isinstance(part, str):
                lines.append(_printable(part))
                continue
            rows = [list(map(_printable, row)) for row in (part.header, *part.rows)]
            widths = [max(map(len, column)) for column in zip(*rows)]
            lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] + [""]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def tagged(tag: str, *texts: str) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        def table(part: Table) -> str:
            rows = [tagged("th", *part.header), *(tagged("td", *row) for row in part.rows)]
            return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"

        return "".join(tagged("p", p) if isinstance(p, str) else table(p) for p in self._parts)
