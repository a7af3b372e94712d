"""The little Markdown that the pages need."""

from collections.abc import Iterable, Sequence


def code(*names: object) -> str:
    return ", ".join(f"`{name}`" for name in names if name != "")


def sentence(text: str) -> str:
    return text and text[0].upper() + text[1:].removesuffix(".") + "."


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Nothing, if there are no rows."""
    if not (body := list(rows)):
        return ""
    lines = [columns, ["-"] * len(columns), *body]
    return "\n".join("|" + "|".join(c.replace("|", r"\|") for c in line) + "|" for line in lines)
