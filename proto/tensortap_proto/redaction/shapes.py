"""Finds the credentials that their own shape gives away, or their place in a URL or a command.

To keep time linear, a repeat is bounded, or cannot pass the place where its rule could start again.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensortap_proto.redaction.named import OPAQUE, Span

# Prefixes, and what follows them. A request's id looks just as random, so there is no general rule.
_ISSUED = {
    "AKIA|ASIA|ABIA|ACCA": r"[0-9A-Z]{16}",  # AWS
    "AIza": r"[\w-]{35}",  # Google
    "eyJ": r"[\w-]{13,}+\.[\w-]++(?:\.[\w-]*+){1,3}",  # a JSON web token
    "LTAI|dapi|dckr_pat_|shp(?:at|ss|ca|pa)_|do[opr]_v1_|ABSK|ATATT|AKCp": (
        r"(?=[A-Za-z_-]{0,31}\d)[A-Za-z\d][\w-]{15,}+"
    ),
    # These could also begin a name in a program or a cluster.
    "(?:hf|api_org|gh[pousr]|gsk|r8|fw|npm|pcsk|tgp_v1|lsv2_(?:pt|sk)|wandb_v1|jina|glsa|glc|sbp"
    "|whsec|sntry[su]|rpa|esecret|lin_api|pat|sk|[sr]k_(?:live|test|prod))_"
    "|(?:xai|pplx|csk|tvly(?:-dev|-prod)?|pa|fc|pul)-": r"[A-Za-z\d]{16}[\w-]*+",
    r"github_pat_|gl(?:pat|rt|dt|ptt)-|nvapi-|sk-|xox[abeprs]-|xapp-|pypi-AgE|GOCSPX-|PMAK-|NRAK-"
    r"|tskey-|AGE-SECRET-KEY-|bedrock-api-key-|hv[sbr]\.": (
        r"(?!(?:[a-z]{1,15}[_-]){1,8}[a-z]{1,15}(?![\w-]))[\w-]{16,}+"
    ),
    r"ya29\.|SG\.|dp\.(?:st|pt)\.": r"[\w-]{16,}+(?:\.[\w-]++)*+|[a-z]\.[\w-]{16,}+",
}
# A word's start, which may follow an escape or a terminal's colour.
_START = r"(?:(?<![\w-])|(?<=\\[nrt])|(?<=%[\dA-Fa-f]{2})|(?<=\[\d\dm)|(?<=\[\dm))"
_ISSUED_KEY = _START + "(?:{})".format(
    "|".join(f"(?:{prefix})(?:{rest})" for prefix, rest in _ISSUED.items())
)
# A key's prefix at the start of a line, in a text whose dots are each followed by a line break.
# A search for one literal character is far quicker than one for _START.
_ISSUED_START = "\n(?:{})".format("|".join(_ISSUED).replace(r"\.", r"\.\n"))
_PRIVATE_KEY_IN_BASE64 = "LS0tLS1CRUdJTi"


class _Rule(NamedTuple):
    hints: tuple[str, ...]  # in lower case; the rule runs only on text that holds one
    sign: str  # for RE2, ignoring case; it is found wherever the rule matches
    kept: str  # what comes before the secret
    secret: str


_SLASHES = r":(?://|\\/\\/)"
_USER = r"""[^\s:/"'\[]*+:"""
# To the last @, since passwords are pasted into URLs unescaped.
_PASSWORD = r"""(?:[^\s"':?&]|:(?!//|\\/)|[?&](?!\w{1,40}=)|['"](?=\w))+(?=@(?!sha256:))"""
_IN_URL = r"(?:[^\x00-\x20:]|:+(?:/?[^\x00-\x20:/\\]|\\[^/]))*?[:/]*@"  # never into the next URL
_WEB = "|".join(f"(?<={scheme})" for scheme in ("http", "https", "ws", "wss", "docker", "oci"))
_WEBHOOKS = (
    r"hooks\.slack\.com/(?:services|workflows|triggers)/|discord(?:app)?\.com/api/webhooks/"
    r"|webhook\.office\.com/webhookb2/|api\.telegram\.org/bot"
)
# The option that takes a password, of programs whose options are too short to give that away.
_TOOLS = {
    "curl": ("-u", "--user", "-U", "--proxy-user"),
    "redis-cli": ("-a",),
    "sshpass": ("-p",),
    **dict.fromkeys(("docker login", "podman login", "registry login", "az login"), ("-p",)),
    "mongosh": ("-p",),
}
_BETWEEN = r"""["']?,? ["']?"""  # two arguments, in a shell or in a printed list

_RULES = (
    _Rule(
        ("private key",),
        "private key",
        r"-----BEGIN [A-Z ]{0,24}PRIVATE KEY[A-Z ]{0,8}-----",
        r"(?:[^-]++|-(?!----))++",
    ),
    _Rule(("ls0tls1crudjti",), "ls0tls1crudjti", "", _PRIVATE_KEY_IN_BASE64 + r"[\w+/]++=*+"),
    # On the web, a number after the colon is a port, and an @ after that is in the path.
    _Rule(
        ("@",),
        _SLASHES + _IN_URL,
        rf"(?=:)(?:(?:{_WEB}){_SLASHES}{_USER}(?!\d{{1,5}}[/?#,\\])|(?!{_WEB}){_SLASHES}{_USER})",
        _PASSWORD,
    ),
    _Rule(
        ("@",),
        _SLASHES + _IN_URL,
        _SLASHES,
        r"(?=\w{0,40}\d|[\w-]++@)[\w-]{20,}+(?=(?::[^\s/@]{0,64})?@)",
    ),
    _Rule(
        ("%3a%2f%2f",),
        "%3a%2f%2f",
        r"(?i:%3A%2F%2F(?:[\w.-]|%40|%2540){0,100}+%3A(?!\d{1,5}%2F))",
        r"(?i:(?:[\w.~+!*-]|%(?!3A%2F%2F))+(?=%40))",
    ),
    _Rule(("@tcp(",), r"@tcp\(", r"(?<![\w.-])[\w.-]{1,64}+:", r"\S{1,128}(?=@tcp\()"),  # Go's
    _Rule(  # a URL without its scheme
        ("@",),
        r"@[a-z0-9_.-]+:[0-9]{2}",
        r"(?<![\w./:-])[\w.-]{1,64}+:(?!//)",
        r"[^\s@/]{1,128}+(?=@[\w.-]{1,100}+:\d{2,5}\b)(?!@sha\d)",
    ),
    _Rule(("jdbc:oracle",), "jdbc:oracle", r"jdbc:oracle:\w{1,8}:\w{1,64}/", r"\S{1,128}(?=@)"),
    _Rule(("hook", "telegram"), _WEBHOOKS, f"(?:{_WEBHOOKS})", r"[\w/@:-]++"),
    _Rule(
        ("sig=", "signature=", "code="),
        "[?&;](?:sig|(?:x-amz-|x-goog-)?signature|code)=",
        r"(?:[?&]|&amp;)(?i:(?:sig|(?:x-amz-|x-goog-)?signature)=|code=(?=[\w%-]{20})(?![A-Z_]++\b))",
        r"[\w%+/=-]++",
    ),
    _Rule(("bearer",), "bearer[ %]", r"(?i:bearer)(?: |%20)", OPAQUE),
    _Rule(
        ("basic ",),
        "basic [a-z0-9+/]{12}",
        r"Basic (?=[A-Za-z]{0,40}[\d=]|[a-zA-Z]{0,40}?[a-z][A-Z]{2})",
        r"(?:[A-Za-z\d+/]{4}){3,}+(?:[A-Za-z\d+/]{2,3}=++)?(?![\w+/])",
    ),
    # In a connection string it is a password, even if it looks like the working directory.
    _Rule(("pwd",), "pwd", r"; ?(?i:pwd) ?= ?", r"""\{(?:[^}\n]|\}\})*+\}?|[^\s;"']++"""),
    _Rule(("password",), ";password=", r"\w;(?i:password)=", r"""[^\n;"'{][^\n;"']{0,200}+(?=;)"""),
    _Rule(  # as requests and httpx take it
        ("auth=(",), r"auth=\(", r"""auth=\(["'][^"'\n]{0,100}+["'], ?["']""", r"""[^"'\n]++"""
    ),
    _Rule(("auth ",), r"auth [a-z0-9_.-]+ ", r"\bAUTH [a-z][\w.-]{0,63}+ ", OPAQUE),  # to Redis
    _Rule(("secret_id",), "secret_id", r"""(?i:secret_id)["']? ?[=:] ?["']?""", OPAQUE),  # Vault's
    _Rule(("wandb login ",), "wandb login ", "wandb login (?:--relogin )?", OPAQUE),
    _Rule(("identified by",), "identified by", "(?i:identified by) '", r"[^'\n]++"),
    _Rule(
        ("mysql",),
        "mysql",
        rf"mysql(?:dump|admin)?(?=[ '\"])[^\n]{{0,200}}?{_BETWEEN}-p",
        r"""[^\s"']++""",
    ),
    *(
        _Rule(
            (tool.rpartition(" ")[2],),
            tool.replace(" ", _BETWEEN),
            tool.replace(" ", _BETWEEN)
            + rf"(?=[ '\"])[^\n]{{0,300}}?[ '\"](?:{'|'.join(options)})"
            + (rf"""(?:{_BETWEEN}|=|(?<=-u))[^\s:"']{{0,100}}+:""" if tool == "curl" else _BETWEEN),
            r"""[^\s"'-][^\s"']*+""",
        )
        for tool, options in _TOOLS.items()
    ),
)
_HINTED = [(hint, rule) for rule in _RULES for hint in rule.hints]

SIGNS = (*dict.fromkeys(rule.sign for rule in _RULES), f"(?:{'|'.join(_ISSUED)})[a-z0-9_.-]{{13}}")


def find(text: str, lowered: str) -> Iterator[Span]:
    for rule in {rule for hint, rule in _HINTED if hint in lowered}:
        for match in _compiled(f"{rule.kept}({rule.secret})").finditer(text):
            yield match.span(1)


def issued_keys(text: str, start: int, end: int) -> list[Span]:
    """Those in one long word."""
    return [match.span() for match in _compiled(_ISSUED_KEY).finditer(text, start, end)]


def may_be_in_words(lines: str) -> bool:
    """Whether one of these lines may hold a credential.

    Each follows a line break, and holds only letters, digits and `_.-`.
    """
    starts = _compiled(_ISSUED_START).search(lines.replace(".", ".\n"))
    return starts is not None or _PRIVATE_KEY_IN_BASE64 in lines


def passwords_of_tools(arguments: Sequence[str]) -> Iterator[int]:
    options: tuple[str, ...] = ()
    is_mysql = False
    for place, argument in enumerate(arguments):
        if (options and arguments[place - 1] in options) or (
            is_mysql and argument.startswith("-p") and argument != "-p"
        ):
            yield place
        program = argument.rpartition("/")[2]
        command = f"{arguments[place - 1].rpartition('/')[2]} {argument}"
        options = _TOOLS.get(program) or _TOOLS.get(command, options)
        is_mysql = is_mysql or program in ("mysql", "mysqldump", "mysqladmin")


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)
