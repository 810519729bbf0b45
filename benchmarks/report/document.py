"""A report as plain text in tables, and its three forms. All escaping happens here."""

import base64
import html
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table as RichTable
from rich.text import Text

Tone = Literal["", "good", "bad", "strong", "faint"]

_STYLES = {"": "", "good": "green", "bad": "bold red", "strong": "bold", "faint": "dim"}

_CSS = """
body{font:15px/1.45 system-ui,sans-serif;color:#1c2128;background:#fff;margin:2rem auto;
max-width:78rem;padding:0 1rem}h2{font-size:1.1rem;margin:2rem 0 .3rem}p{margin:.3rem 0}
div{overflow-x:auto}table{border-collapse:collapse;font-variant-numeric:tabular-nums;font-size:14px}
th,td{padding:.2rem .6rem;border-bottom:1px solid #e1e4e8;text-align:left;vertical-align:top}
th{border-bottom:2px solid #444}.number{text-align:right;white-space:nowrap}img{max-width:100%}
.good{color:#116329}.bad{color:#b3261e;font-weight:600}.strong{font-weight:600}
.faint,ul{color:#656d76}ul{font-size:13px;margin:.4rem 0}
"""


@dataclass(frozen=True)
class Cell:
    text: str
    tone: Tone = ""


@dataclass
class Table:
    title: str
    columns: Sequence[str]
    """A name that starts with `>` is a column of numbers. Empty columns are not shown."""
    rows: list[Sequence[Cell | str]] = field(default_factory=list)
    caption: str = ""
    notes: list[str] = field(default_factory=list)
    spare: Sequence[str] = ()
    """The columns that a narrow terminal does without, in the order in which they go."""

    def shown(self, without: Sequence[str] = ()) -> list[tuple[str, bool, list[Cell]]]:
        """Each column's name, whether it holds numbers, and its cells."""
        cells = [[c if isinstance(c, Cell) else Cell(c) for c in row] for row in self.rows]
        return [
            (name.lstrip(">"), name.startswith(">"), [row[index] for row in cells])
            for index, name in enumerate(self.columns)
            if any(row[index].text for row in cells) and name.lstrip(">") not in without
        ]


@dataclass(frozen=True)
class Picture:
    title: str
    svg: bytes


Part = Table | Picture | str
"""A string is a paragraph."""


def printable(text: str) -> str:
    """`text` on one line, with nothing that a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def terminal() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, 132)  # A log has no edge to fold tables at.
    return console


def show(console: Console, parts: Iterable[Part]) -> None:
    for part in parts:
        if isinstance(part, str):
            console.print(Text(printable(part)), soft_wrap=True)
        elif isinstance(part, Table):
            console.print(Text("\n" + printable(part.title), "bold"))
            if part.caption:
                console.print(Text(printable(part.caption)))
            if part.shown():
                console.print(_fitted(part, console.width))
            for note in part.notes:
                console.print(Text(printable(note), "dim"))


def _fitted(table: Table, width: int) -> RichTable:
    for dropped in range(len(table.spare) + 1):
        columns = table.shown(table.spare[:dropped])
        widths = [max(len(name), *(len(c.text) for c in cells)) for name, _, cells in columns]
        if sum(widths) + 2 * (len(columns) - 1) <= width:
            break
    fitted = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for name, numbers, _ in columns:
        justify: JustifyMethod = "right" if numbers else "left"
        fitted.add_column(Text(name), justify=justify, overflow="fold", no_wrap=numbers)
    for row in zip(*(cells for *_, cells in columns), strict=True):
        fitted.add_row(*(Text(printable(cell.text), _STYLES[cell.tone]) for cell in row))
    return fitted


def plain_text(parts: Iterable[Part]) -> str:
    text = io.StringIO()
    show(Console(file=text, width=120, color_system=None, force_jupyter=False), parts)
    return "\n".join(line.rstrip() for line in text.getvalue().strip("\n").splitlines())


def markdown(title: str, parts: Iterable[Part]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#!]", r"\\\g<0>", printable(text))

    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(cells) + " |"

    def cell_text(cell: Cell) -> str:
        bold = cell.text and cell.tone in ("bad", "strong")
        return f"**{escape(cell.text.strip())}**" if bold else escape(cell.text)

    blocks = [f"# {escape(title)}"]
    for part in parts:
        if isinstance(part, str):
            blocks.append(escape(part))
        elif isinstance(part, Table):
            blocks += [f"## {escape(part.title)}", escape(part.caption)]
            if columns := part.shown():
                rows = zip(*(cells for *_, cells in columns), strict=True)
                lines = [
                    line(escape(name) for name, *_ in columns),
                    line("---:" if numbers else "---" for _, numbers, _ in columns),
                    *(line(map(cell_text, row)) for row in rows),
                ]
                blocks.append("\n".join(lines))
            blocks.append("\n".join(f"- {escape(note)}" for note in part.notes))
    return "\n\n".join(filter(None, blocks)) + "\n"


def web_page(title: str, parts: Iterable[Part]) -> str:
    """One file, with no script and nothing to fetch."""

    def tag(name: str, text: str, *classes: str) -> str:
        style = f' class="{" ".join(filter(None, classes))}"' if any(classes) else ""
        return f"<{name}{style}>{html.escape(printable(text))}</{name}>" if text or classes else ""

    body = [tag("h1", title)]
    for part in parts:
        if isinstance(part, str):
            body.append(tag("p", part))
        elif isinstance(part, Picture):
            source = "data:image/svg+xml;base64," + base64.b64encode(part.svg).decode()
            body += [tag("h2", part.title), f'<img alt="{html.escape(part.title)}" src="{source}">']
        else:
            columns = [
                [tag("th", name, "number" * numbers)]
                + [tag("td", cell.text, "number" * numbers, cell.tone) for cell in cells]
                for name, numbers, cells in part.shown()
            ]
            rows = "\n".join(f"<tr>{''.join(row)}</tr>" for row in zip(*columns, strict=True))
            notes = "".join(tag("li", note) for note in part.notes)
            body += [tag("h2", part.title), tag("p", part.caption)]
            body.append(f"<div><table>{rows}</table></div><ul>{notes}</ul>")
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"{tag('title', title)}<style>{_CSS}</style>"
    )
    return f'<!doctype html>\n<html lang="en">{head}\n' + "\n".join(body) + "\n</html>\n"
