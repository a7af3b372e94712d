"""Finds the credentials that a name gives away: a name, a link such as `=`, and a value.

A search resumes after the value that it has read, and all else is bounded, so time is linear.
"""

import enum
import functools
import re
import string
from collections.abc import Iterator

MARK = "[REDACTED]"
LONGEST_NAME = 64

Span = tuple[int, int]


class Strength(enum.IntEnum):
    """Which values a name makes secret."""

    RANDOM = 1  # Most keys are those of a cache or a mapping.
    OPAQUE = 2  # In inference most tokens are words, counts or costs.
    ANY = 3
    HEADER = 4  # any, but for a scheme and the names of parameters


# How the names end. Each is a literal, which is quick to seek, and a pattern for the rest.
STEMS = {
    "pass": "(?:word|wd|[_-]?phrase|code)?",
    "pw": "d?",
    "secret": "",
    "cred": "(?:ential)?",
    "key": "",
    "token": "",
    "auth": "(?:orization|entication)?",
    "cookie": "",
    "jwt": "",
    "bearer": "",
    "accesssignature": "",
    "_pat": "",
    "sess": "(?:ion)?id",
    "_assertion": "",
    "salt": "",
    "otp_seed": "",
    "honeycomb-team": "",
}
_PROVIDER = (
    "openai|anthropic|claude|gemini|groq|cohere|mistral|together|replicate|azure|aws|gcp|ngc|wandb"
    "|hf|huggingface|hugging_face|hub|github|gh|gitlab|slack|discord|telegram|stripe|npm|pypi|vault"
    "|datadog|sentry|tensortap"
)
_SUFFIX = (
    r"(?:[_.-]?(?:\d{1,2}|value|string|str|data|hash|base(?:64)?|b64|plain|list|header"
    r"|prod|production|staging|dev|test|old|new|primary|secondary|confirm(?:ation)?"
    rf"|backup|fallback|default|admin|root|db|redis|{_PROVIDER}))?"
)

_ACCESS = f"access|api|auth|bearer|bot|refresh|security|session|private|secret|oauth|{_PROVIDER}"
_OF_VOCABULARY = "eos|bos|pad|unk|sep|cls|mask|stop|image|audio|video|start|end|first|last"
_NAMES = [
    (strength, f"(?:{pattern})s?{_SUFFIX}$")
    for strength, pattern in (
        (None, rf"(?<![a-z])(?:{_OF_VOCABULARY})[_.-]?token"),
        (None, r"(?:public|pub|cache|object|s3|idempotency|partition|routing|primary)[_.-]?key"),
        (None, r"oldpwd|(?:by|com)pass"),
        (Strength.HEADER, r"authorization|cookie"),
        (Strength.OPAQUE, rf"(?:{_ACCESS})[_.-]?token(?=s)"),  # which may be a count
        (Strength.RANDOM, r"token(?=s)"),
        (
            Strength.ANY,
            r"pass(?:word|wd|[_-]?phrase|code)|secret|credential|(?<![a-z])creds|pwd|(?<![a-z])pw|accesssignature"
            r"|(?:db|database|pg|mysql|redis|smtp|mail|ftp|ssh|ldap|proxy|admin|root|user|auth|key"
            r"|store|require)[_.-]?pass|(?:basic|redis|redis_?cli|master)[_.-]?auth"
            r"|(?:api|access|account|private|secret|licen[cs]e|master|signing|encryption|hmac|auth"
            rf"|subscription|client|consumer|app|application|admin|functions|{_PROVIDER})[_.-]?key"
            rf"|(?:{_ACCESS}|admin|ingest|csrf|xsrf|sas|(?<![a-z])id)[_.-]?token",
        ),
        (
            Strength.OPAQUE,
            r"token|(?<![a-z])(?:pass|auth|authentication)|jwt|bearer|_pat|(?:php|j)sess(?:ion)?id"
            r"|(?<![\w.-])sessionid|client_assertion|(?<![a-z])salt|otp_seed|honeycomb-team",
        ),
        (Strength.RANDOM, r"key"),
    )
]
# Most spans of an LLM count `tokens` or time a `token`. In an encoded attribute, 0x12 and a length
# follow the name, and then a tag that tells a number from a text or a list.
_ENDINGS = "|".join(stem + rest for stem, rest in STEMS.items() if stem not in ("token", "pw"))
SIGN = (
    rf"(?:{_ENDINGS}|(?:{_ACCESS}|admin|ingest|srf|sas|id)[_.-]?token)s?{_SUFFIX}[^a-z0-9_.-]"
    rf"|token{_SUFFIX}[^a-z0-9_.\x12-]|tokens[=:] ?(?:[{{]|[0-9]+[a-z])"
    rf"|tokens{_SUFFIX}[\\\"']*(?:[=:] ?[\[(\\\"'a-z]|[ ,] ?[\"'])"
    rf"|tokens?{_SUFFIX}\x12[\x80-\xff]{{0,3}}[\x00-\x7f][\x0a\x2a]"
    rf"|pwd|pws?{_SUFFIX}[\x12 =:\\\"'%&>\[\]]"
)
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.-"


@functools.lru_cache(maxsize=4096)
def strength_of(name: str) -> Strength | None:
    """None for a name that says nothing of its value. `name` has at most LONGEST_NAME."""
    lowered = name.lower()
    if any(stem in lowered for stem in STEMS):
        for strength, pattern in _NAMES:
            if _compiled(pattern).search(lowered):
                is_variable = strength is Strength.RANDOM and name.endswith("_KEY")
                return Strength.OPAQUE if is_variable else strength
    return None


def is_flag_for_secret(word: str) -> bool:
    """Whether the next argument is secret, whatever it looks like."""
    if not word.startswith("-") or word.startswith(("--no-", "--use-", "--ask-")):
        return False
    strength = strength_of(word[-LONGEST_NAME:]) or 0
    return strength >= Strength.ANY or word.lstrip("-") in ("token", "pass")


_QUANTITY = (
    r"[-+]?\d{1,12}+(?:\.\d{1,20}+)?+(?:e[-+]\d{1,3}+)?+"
    r"(?:[num]?s|sec|[kmg]i?b|bytes)?+\.?+(?![\w.~+/-])"
)
_IN_TOKEN = r"(?:[\w.~+/-]|%(?:2[bf]|3d))"
OPAQUE = (
    rf"(?i:(?={_IN_TOKEN}{{8}})(?!{_QUANTITY})(?=[\d.+-]{{0,99}}+[a-z_~/])"
    rf"(?=[a-z_.~+/-]{{0,20}}+\d|[\w.~+/-]{{20}}){_IN_TOKEN}++=*+)"
)
# A long run of letters and digits, as no word or path has. A hash has only one case.
_RUN = r"(?=[\w+/-]{0,24}?(?=[A-Za-z]{0,31}\d)(?=\d{0,31}[A-Za-z])[A-Za-z\d]{16})"
_RANDOM = rf"{_RUN}(?=[\w+/-]{{0,40}}?[A-Z])(?=[\w+/-]{{0,40}}?[a-z])[\w+/-]++=*+"
_SHAPES = {Strength.OPAQUE: OPAQUE, Strength.RANDOM: _RANDOM}


def looks_secret(value: str, strength: Strength) -> bool:
    """Whether `value` is secret after a name that is weaker than ANY."""
    return _compiled(_SHAPES[strength]).fullmatch(value) is not None


def is_random(value: str) -> bool:
    return _compiled(rf"{_RUN}\w[\w+-]*+=*+").fullmatch(value) is not None


# Text gets quoted again as it passes through JSON, HTML and URLs, and coloured for a terminal.
_QUOTE = r"""(?:'{3}|"{3}|\\{0,7}["'`]|&quot;|&#(?:34|39|x27);|%2[27]|\\u002[27])"""
_COLOUR = r"(?:\x1b\[[\d;]{0,12}m){0,3}"
_GAP = r"(?:\s|\\[nrt]|%20){0,40}+"
_EQUALS = r"(?:=>|(?<= )->|:=|[=:]|%(?:25)?3[ad]|\\(?:x|u00)3d)"
_LINK = (
    rf"(?P<sign>(?:(?<!tokens)\[\d{{1,3}})?{_QUOTE}?\]?{_COLOUR}[ \t]{{0,40}}+{_EQUALS}(?!:)"
    rf"{_COLOUR}(?:[ \t]|%20){{0,40}}+)"
    rf"|(?P<field>{_QUOTE}?,?{_GAP}{_QUOTE}?value{_QUOTE}? ?[=:] ?)"  # {name: ..., value: ...}
    rf"|(?P<comma>{_QUOTE},{_GAP})"
    r"|(?P<tag>>(?=[^<]{1,4096}</))"
    r"|(?P<call>(?=\(b?[\"']))"
    r"|(?P<space>(?: (?:is|was|provided|given|used):?)?[ \t]{1,8}+(?:\\\n[ \t]{0,40}+)?)"
)
_OPENING = rf"[bur]?({_QUOTE})"
# Punctuation is part of a password, unless the next field or the end of a clause follows it.
_WORD = (
    r"""(?:\[REDACTED\]|[^\s"'&,;)}\]\\\x1b]|\\++(?!["'])"""
    r"|[&,;)}\]](?=[\w!@#$%^*+])(?![\w.-]{1,40}[=:]))++"
)
_NOTHING = r"(?:None|True|False|null|true|false|nil|<nil>|undefined)(?![^\s,;)}\]\\\x1b])"
# What an error goes on to say, as in "cannot read the password: permission denied".
_PROSE = (
    r"(?i:not?|is|was|the|an?|must|should|can(?:not)?|could|unable|failed|error|invalid|missing"
    r"|required|expired|expected|empty|incorrect|wrong|unknown|unauthorized|forbidden|denied"
    r"|permission|access|too|field|please|timeout|context|connection|eof)(?![^\s,;:.])(?![,;:.]\S)"
    r"|[\w.]{1,80}(?:Error|Exception)\b|[45]\d\d [A-Z][a-z]"
)
_CLAUSE = r"[A-Za-z][a-z]{1,14}(?::? [A-Za-z/][^\s=:]{0,80}+(?!=))"
_CONTAINER = rf"(?:Some|Optional|[A-Za-z_][\w.:]{{0,40}}(?=[(\[{{]+{_OPENING}|\(\[))?(?=[(\[{{])"
_IN_CONTAINER = (
    rf"(?P<quote>{_OPENING})|(?P<word>{re.escape(MARK)}|[^\s\"',:=()\[\]{{}}\\]++(?:=++(?![\w\"']))?)"
    r"|(?P<open>[(\[{]\s*+)|(?P<close>\s*+[)\]}])|,\s*+|\\[nrt]|[^\S\n]++|[^\n]"
)
_YAML_ITEM = r"\r?\n[ \t]{0,40}- +"
_NEXT_LINE = r"\r?\n[ \t]{1,40}+(?=[^\s:=]{1,4096}+(?:\s|$))"
_YAML_BLOCK = r"[|>][+-]?\r?\n([ \t]++)(?P<text>[^\n]*+(?:\n\1[^\n]*+)*+)"
_SCHEME = (
    r"(?i:(?:bearer|basic|digest|token|negotiate|ntlm|api-?key|key|aws4-[\w-]{1,20})(?: |%20|\+))"
)
_PARAMETER = r"""[\w.-]{1,64}=(?:"([^"\n]++)"|([^\s"'=;,\\][^\s"';,\\]*+))(?:[;,] ?)?"""


def find(text: str, lowered: str) -> Iterator[Span]:
    for stem, rest in STEMS.items():
        if stem in lowered:
            read = dict.fromkeys(Strength, 0)  # A weak name's list may hold a strong name.
            for link in _compiled(f"{stem}{rest}s?{_SUFFIX}(?=(?P<link>{_LINK}))").finditer(
                lowered
            ):
                before = text[max(link.end() - LONGEST_NAME, 0) : link.end()]
                lead = before.rstrip(_NAME_CHARACTERS)
                name = before[len(lead) :]
                if (strength := strength_of(name)) and link.start() >= read[strength]:
                    value = _Value(text, link.end("link"))
                    value.read_after(lead, name, link, strength)
                    read[strength] = value.at if value.at > link.end("link") else 0
                    yield from value.secrets


class _Value:
    """Reads one value from `at` on, and notes which parts of it are secret."""

    def __init__(self, text: str, at: int) -> None:
        self.text, self.at = text, at
        self.secrets: list[Span] = []

    def read_after(self, lead: str, name: str, link: re.Match[str], strength: Strength) -> None:
        lowered = name.lower()
        is_password = "pass" in lowered and strength is Strength.ANY
        if strength is Strength.RANDOM and lead.lower().endswith(("api ", "access ", "?", "&")):
            strength = Strength.OPAQUE
        if link["sign"]:
            if lowered.endswith("pwd") and self._sees(rf"(?:{_OPENING})?(?:/|[A-Za-z]:\\)"):
                return  # the working directory
            if link["sign"].endswith(": ") and (
                self._sees(_PROSE)
                or (not is_password and lowered.isalpha() and self._sees(_CLAUSE))
            ):
                return
            self._read(strength)
            while self.secrets and self._skip(rf", (?={_RUN}[\w+-]++(?![=:/.]))"):
                self._take(r"[\w+-]++")
        elif link["field"]:
            self._read(strength)
        elif link["call"] is not None:  # as in HTTPBasicAuth("me", ...), or get_secret("name")
            if name[0].isupper():
                self._read(min(strength, Strength.OPAQUE))
        elif link["tag"]:
            if lead.endswith(("<", ":")):
                self._take(_SHAPES.get(strength, r"[^<]++"))
        elif is_flag_for_secret(name) and not lead.endswith(("}", ")", ">")):
            if not self._sees(rf"(?:{_OPENING})?-"):
                self._read_one(max(strength, Strength.ANY))
                further = rf"(?:{_QUOTE}?,? {_QUOTE}?)(?={_RUN}\w)"
                while self._skip(further):
                    self._take(r"[\w+-]++=*+")
        elif link["comma"]:
            is_pair = _compiled(rf"\(b?{_QUOTE}$").search(lead) and self._sees(
                r"""b?\\?["'][^"'\n]{1,4096}+["']\)"""
            )
            if self._sees(_OPENING) or self._sees(r"\["):
                is_sure = is_pair or (strength is Strength.HEADER and self._sees(f".{_SCHEME}"))
                self._read(strength if is_sure else min(strength, Strength.OPAQUE))
        elif is_password:
            self._read_one(strength if self._sees(r"'[^\s']{1,200}'") else Strength.OPAQUE)
        elif "sess" not in lowered and self._sees(f"(?:{_OPENING})?{_RUN}"):
            self._read_one(min(strength, Strength.OPAQUE))

    def _read(self, strength: Strength) -> None:
        if not self._sees(re.escape(MARK)) and self._skip(_CONTAINER):
            self._read_container(strength)
        elif strength >= Strength.ANY and (block := self._skip(_YAML_BLOCK)):
            self.secrets.append(block.span("text"))
        elif self._sees(_YAML_ITEM):
            while self._skip(_YAML_ITEM):
                self._read_one(strength)
        elif self._skip(_NEXT_LINE):
            self._read_one(min(strength, Strength.OPAQUE))
        else:
            self._read_one(strength)

    def _read_one(self, strength: Strength) -> None:
        quote = self._skip(_OPENING)
        if strength < Strength.ANY:
            self._take(_SHAPES[strength])
        elif strength is Strength.HEADER:
            self._read_header()
        elif quote:
            self._take(_until(quote[1]))
        elif not self._sees(_NOTHING):
            self._take(_WORD)

    def _read_header(self) -> None:
        has_scheme = self._skip(_SCHEME)
        if self._sees(_PARAMETER):
            while parameter := self._skip(_PARAMETER):
                self.secrets.append(parameter.span(1 if parameter[1] else 2))
        elif not self._sees(_NOTHING):
            self._take(_WORD)
            if not has_scheme and self._skip(f" (?={OPAQUE})"):  # That was an unknown scheme.
                self._take(OPAQUE)

    def _read_container(self, strength: Strength) -> None:
        """Its values are secret, and its keys are not. If it is not closed, its line ends it."""
        depth = 0
        while part := self._skip(_IN_CONTAINER):
            start, end = part.span()
            if part["quote"]:
                quote, start = part[2], end
                self._skip(_until(quote))
                end = self.at
                self._skip(re.escape(quote))
            elif not part["word"]:
                depth += bool(part["open"]) - bool(part["close"])
                if depth <= 0:
                    return
                continue
            elif _compiled(rf"{_NOTHING}|(?i:bearer|basic) ").match(self.text, start):
                continue
            if (
                start < end
                and not self._sees(r"[:=(]")
                and (strength >= Strength.ANY or looks_secret(self.text[start:end], strength))
            ):
                self.secrets.append((start, end))

    def _sees(self, pattern: str) -> bool:
        return _compiled(pattern).match(self.text, self.at) is not None

    def _skip(self, pattern: str) -> re.Match[str] | None:
        if match := _compiled(pattern).match(self.text, self.at):
            self.at = match.end()
        return match

    def _take(self, pattern: str) -> None:
        if match := self._skip(pattern):
            self.secrets.append(match.span())


def _until(quote: str) -> str:
    return rf"(?:(?!{re.escape(quote)})(?:\\.|[^\n]))++"


@functools.cache  # At first use, since most programs never need most of them.
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)
