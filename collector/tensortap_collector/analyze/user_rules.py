"""A user's own grouping rules: the `[[grouping]]` tables of the collector's config file."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, Self

import re2
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

_Text = Annotated[str, Field(min_length=1, max_length=1_000)]


class Rule(BaseModel):
    """Errors that meet every condition given form one issue, named by `fingerprint`.

    `type`, `message` and `stack` are RE2 patterns, found anywhere in the text. RE2 never
    backtracks, so no rule can stall the collector. Each distinct text that the capturing groups
    of these patterns match makes an issue of its own.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    fingerprint: _Text
    service: _Text | None = None
    type: _Text | None = None
    message: _Text | None = None
    stack: _Text | None = None
    title: _Text | None = None

    @field_validator("type", "message", "stack")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        if pattern is not None:
            try:
                _compiled(pattern)
            except re2.error as error:
                raise ValueError(f"not an RE2 pattern: {error.args[0].decode()}") from None
        return pattern

    @model_validator(mode="after")
    def _has_a_condition(self) -> Self:
        if not (self.type or self.message or self.stack):
            raise ValueError("a grouping rule needs at least one of type, message and stack")
        return self


def first_match(
    rules: Sequence[Rule], service: str, error_type: str, message: str, stack: str
) -> tuple[Rule, list[str]] | None:
    """The first rule that applies, with what its groups captured."""
    for rule in rules:
        if rule.service not in (None, service):
            continue
        captured: list[str] = []
        conditions = ((rule.type, error_type), (rule.message, message), (rule.stack, stack))
        for pattern, subject in conditions:
            if pattern is None:
                continue
            if (match := _compiled(pattern).search(subject)) is None:
                break
            captured += match.groups("")
        else:
            return rule, captured
    return None


@functools.cache
def _compiled(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False  # it would print to stderr what the exception says
    return re2.compile(pattern, options)
