"""The manual's pages, read as a Markdown renderer reads them."""

import functools
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@dataclass(frozen=True)
class Cell:
    text: str
    code: list[str]  # what stands in backticks


@dataclass(frozen=True)
class Example:
    page: Path
    line: int
    source: str

    def __str__(self):
        return f"{self.page.stem}:{self.line}"


@functools.cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def text_of(inline):
    return "".join(part.content for part in inline.children)


def examples(language):
    return [
        Example(page, token.map[0] + 1, token.content)
        for page in PAGES
        for token in tokens(page)
        if token.type == "fence" and token.info == language
    ]


def rows(page, *, under=None):
    """The rows of a page's tables, or of those right under one heading, by their columns' names."""
    found, heading, columns, cells, parent = [], None, [], [], None
    for token in tokens(page):
        if token.type == "inline" and parent == "heading_open":
            heading = text_of(token)
        elif token.type == "inline" and parent == "th_open":
            columns.append(text_of(token))
        elif token.type == "inline" and parent == "td_open":
            code = [part.content for part in token.children if part.type == "code_inline"]
            cells.append(Cell(text_of(token), code))
        elif token.type == "table_open":
            columns = []
        elif token.type == "tr_close" and cells:
            if under in (None, heading):
                found.append(dict(zip(columns, cells, strict=True)))
            cells = []
        parent = token.type
    return found


def names_in(table, column):
    return {name for row in table if column in row for name in row[column].code}
