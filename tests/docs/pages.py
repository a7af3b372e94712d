"""The manual's pages, read as a Markdown renderer reads them."""

import functools
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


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
