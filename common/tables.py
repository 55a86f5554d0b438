"""A table that shows as text in a terminal, and as HTML in a notebook."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, repr=False)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    caption: str = ""

    def __repr__(self) -> str:
        lines = [self.header, *([*map(_text, row)] for row in self.rows)]
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        texts = ["   ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in lines]
        return "\n".join([self.caption, *texts] if self.caption else texts)

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[Any]) -> str:
            styles = ["text-align: left; white-space: pre", *["text-align: right"] * (len(cells) - 1)]
            texts = (html.escape(_text(cell)) for cell in cells)
            return "".join(
                f'<{tag} style="{s}">{text}</{tag}>' for s, text in zip(styles, texts, strict=True)
            )

        body = "".join(f"<tr>{line('td', row)}</tr>" for row in self.rows)
        caption = f"<p>{html.escape(self.caption)}</p>" if self.caption else ""
        return (
            f"{caption}<table><thead><tr>{line('th', self.header)}</tr></thead><tbody>{body}</tbody></table>"
        )


def _text(value: Any) -> str:
    if isinstance(value, float) and not abs(value) >= 1000:
        return f"{value:.4g}"
    return f"{value:,.0f}" if isinstance(value, int | float) else "" if value is None else str(value)
