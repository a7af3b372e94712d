"""The rule for which settings may leave the process, and those that an engine's plugin has noted.

The rule has to hold for flags that nobody here has seen. So text, lists and mappings are withheld,
unless both the name and the value look like a choice from a fixed list. What differs between sound
workers is left out altogether: it could be blamed, and no two workers would have one digest.

A withheld value is sent as "(set)", so two replicas with different chat templates look alike.
"""

import dataclasses
import enum
import functools
import re
from collections.abc import Collection, Iterator, Mapping

from tensortap._core.agent import beat_soon
from tensortap_proto.redaction import is_secret

WITHHELD = "(set)"

_MAX_NESTING, _MAX_ITEMS = 4, 4
_LARGE = 10**9  # A whole number from here on may be a key, an address or a time.
_NAME = re.compile(r"[A-Za-z]\w{0,63}", re.ASCII)
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These are matched against a name's words, in lower case and joined by spaces.
_LEFT_OUT = re.compile(
    # Credentials, which may be numbers,
    r"\b(?:\w*(?:secret|password|passwd|passphrase|passcode|credential|apikey)s?|keys?(?! value)"
    r"|(?:o|basic)?auth|authorization|cookie|creds|pass(?! config)|pwd|pin$|otp|salt|token$"
    # who and where a worker is,
    r"|(?<!token )id|ids|uuid|[pgu]id|name|names|hostname|user|account|index$|idx|(?<!lora )ranks?"
    r"|ports?|hosts?|ip|addr|address|urls?|uri|endpoints?|socket|fd|ifname|hca|nodes?|master"
    r"|local(?! (?:attention|base|experts))"
    r"|numa|bind|affinity|cpus|gpus|devices|device$|paths?|dir|directory|folder|files?|root|home"
    # and what it draws or measures.
    r"|seeds?|nonce|time$|timestamp|free|available|measured|[cg]pu blocks$)\b"
)
_CHOICE = re.compile(
    r"\b(?:act|activation|algo|algorithm|architectures|backends?|class|connector|convert|dtype|fmt"
    r"|format|impl|implementation|layout|level|method|mode|parser|policy|precision|proto|providers"
    r"|quantization|reduction|role|runner|scheme|search|strategy|transport|type)$"
    r"|\bbackend (?:decode|prefill)$|^activation function$"
)
# A value that looks like a choice: one word with at most six digits, since an API key has more.
_WORD = re.compile(r"(?=(?:\D*\d){0,6}\D*$)[A-Za-z][\w+-]{0,47}", re.ASCII)

noted: Mapping[str, str] = {}  # Replaced, never changed, so reading it takes no lock.


def note(prefix: str, values: object, *, omit: Collection[str] = ()) -> None:
    """Add to this process's configuration what `flatten` makes of a mapping or a dataclass."""
    global noted
    noted = {**noted, **flatten(prefix, values, omit=omit)}
    beat_soon()


def forget() -> None:
    global noted
    noted = {}


def flatten(
    prefix: str, values: object, *, mappings: int = 1, omit: Collection[str] = ()
) -> dict[str, str]:
    """The settings in `values` that may be sent, by dotted name, without the fields in `omit`.

    Dataclasses are opened. A mapping's keys may be a user's words, so only those in the first
    `mappings` levels are.
    """

    def entries(path: str, owner: object, level: int) -> Iterator[tuple[str, str]]:
        members = _members(owner)
        for key, value in members.items():
            if not isinstance(key, str) or key in omit or _is_left_out(key):
                continue
            short = key.removesuffix("_config")
            name = f"{path}.{key if short in members else short}"
            if _is_record(value) or (isinstance(value, Mapping) and value and level < mappings):
                yield name, WITHHELD  # against the None of a worker that has no such part
                if level < _MAX_NESTING:
                    yield from entries(name, value, level + 1)
            else:
                yield name, _shown(key, value)

    return dict(entries(prefix, values, 1))


def _is_record(value: object) -> bool:
    return dataclasses.is_dataclass(type(value))


def _members(owner: object) -> dict[object, object]:
    if isinstance(owner, Mapping):
        return dict(owner)
    if not dataclasses.is_dataclass(owner):
        return {}
    # A field that the constructor does not take is no flag: it is worked out, or measured.
    names = (field.name for field in dataclasses.fields(owner) if field.init)
    return {name: getattr(owner, name, None) for name in names}


@functools.lru_cache(maxsize=2048)
def _is_left_out(key: str) -> bool:
    return not _NAME.fullmatch(key) or is_secret(key, "") or bool(_LEFT_OUT.search(_words(key)))


def _words(key: str) -> str:
    return " ".join(_WORDS.findall(key)).lower()


def _shown(key: str, value: object) -> str:
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value, str) and _WORD.fullmatch(value) else value.name
    if value is None or isinstance(value, bool):
        return str(value)
    if isinstance(value, float):  # One file says 10000 where another says 10000.0.
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, int):
        return str(int(value)) if abs(value) < _LARGE else WITHHELD
    if (type(value).__module__, type(value).__name__) == ("torch", "dtype"):
        return str(value).removeprefix("torch.")
    if isinstance(value, str | list | tuple | set | Mapping) and not value:
        return "None"
    items = value if isinstance(value, list | tuple) and len(value) <= _MAX_ITEMS else [value]
    are_words = all(isinstance(item, str) and _WORD.fullmatch(item) for item in items)
    return "+".join(map(str, items)) if are_words and _CHOICE.search(_words(key)) else WITHHELD
