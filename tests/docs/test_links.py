"""A reader can follow every link, and reach every page."""

import re
from collections import Counter
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import PAGES, ROOT, text_of, tokens


def links(page):
    """The file and anchor of each link or image that stays within the project."""
    for token in tokens(page):
        for part in token.children or ():
            address = urlsplit(part.attrGet("href") or part.attrGet("src") or "")
            if not address.scheme and (address.path or address.fragment):
                target = page.parent / unquote(address.path) if address.path else page
                yield target.resolve(), address.fragment


def anchors(page):
    """As GitHub makes them."""
    headings = Counter(
        re.sub(r"[^\w\- ]", "", text_of(inline).lower()).replace(" ", "-")
        for opening, inline in pairwise(tokens(page))
        if opening.type == "heading_open"
    )
    return {f"{name}-{n}" if n else name for name, count in headings.items() for n in range(count)}


@pytest.fixture(scope="module")
def anchors_by_page():
    return {page.resolve(): anchors(page) for page in PAGES}


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT))
)
def test_every_link_and_anchor_resolves(page, anchors_by_page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not (target.exists() and target.is_relative_to(ROOT.resolve()))
        or (anchor and anchor not in anchors_by_page.get(target, ()))
    ]
    assert broken == []


def test_every_page_is_linked_from_the_readme_or_a_guide():
    starts = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    listed = {target for page in starts for target, _ in links(page) if target != page.resolve()}
    assert [page for page in PAGES if page.resolve() not in listed] == []


def test_every_page_that_code_or_configuration_names_exists():
    folders = ("agent", "benchmarks", "collector", "deploy", "examples", "scripts", "tests")
    kinds = {".py", ".yml", ".yaml", ".toml", ".json", ".html", ".txt", ".sh", ".service"}
    named = {
        (name, path)
        for folder in folders
        for path in (ROOT / folder).rglob("*")
        if path.suffix in kinds
        for name in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text(encoding="utf-8"))
    }
    assert named
    assert [(name, path) for name, path in named if not (ROOT / name).exists()] == []
