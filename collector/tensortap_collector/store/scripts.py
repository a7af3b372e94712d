"""Builds Redis scripts from the functions in lua/, and encodes their arguments.

The files in lua/ read as one program, in the order of `_FILES`. A function becomes a script by a
line above it that gives its flags for Redis, and Python calls it by its parameters' names:

    -- script: allow-oom
    local function forget(worker, models) ... end

    await shard.call("forget", worker="w1", models=[{"name": "m", "version": "2"}])

Arguments travel as MessagePack, so numbers, booleans, None, lists and dicts keep their types. A
Lua number is a double: pass an integer that is stored as text, or may exceed 2**53, as a string.

Redis runs a script's whole text at each call, so a script holds only the top-level declarations
that its function needs. Those must be `local`, with their bodies indented. When an argument is
None, the function's lines `if PARAMETER then ... end` are left out, with all that only they need.

Constants that both languages use are declared once, with `define`.
"""

import functools
import hashlib
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources

import msgpack

_FILES = (
    "common",
    "breakdowns",
    "issues",
    "issue_cursors",
    "metrics",
    "fleet",
    "export",
    "requests",
    "batches",
    "trim",
    "directory",
)

# Any shebang makes a Redis at its maxmemory refuse the whole script, never a part of it.
_SHEBANGS = {
    "writes": "#!lua",
    "allow-oom": "#!lua flags=allow-oom",
    "no-writes": "#!lua flags=no-writes",
}
_DECLARATION = re.compile(
    r"^(?:-- script: (?P<flags>\S+)\n)?"
    r"(?P<code>local (?:function (?P<function>\w+)\((?P<parameters>[^)]*)\)|(?P<names>[\w, ]+) =)"
    r".*\n(?:(?:[ })].*|end)?\n)*)",
    re.MULTILINE,
)
_NOT_CODE = re.compile(r"""--.*|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\"""")
_VARIABLE = re.compile(r"(?<![\w.:])[A-Za-z_]\w*|(?<=\.\.)[A-Za-z_]\w*")
_REDIS_GLOBALS = {"KEYS", "ARGV"}
_LUA_FORMATS = {"B": "B", "H": "I2", "I": "I4", "Q": "I8", "q": "i8", "f": "f", "d": "d"}

# Longer byte strings follow the packed arguments, which saves Lua from copying them once more.
_MAX_PACKED_BYTES = 1024

Constant = int | float | str | bytes | struct.Struct | Sequence["Constant"]

_constants: dict[str, str] = {}
_packer = msgpack.Packer(use_bin_type=False)  # cmsgpack has no binary type


def define(**constants: Constant) -> None:
    """Declares constants for all of lua/. Call it when a module is imported.

    A `struct.Struct` named NAME becomes the same layout for Lua's `struct`, and NAME_SIZE.
    """
    for name, value in constants.items():
        if _constants.setdefault(name, _literal(value)) != _literal(value):
            raise ValueError(f"the Lua constant {name} already has another value")
        if isinstance(value, struct.Struct):
            define(**{f"{name}_SIZE": value.size})


def pack(value: object) -> bytes:
    packed: bytes = _packer.pack(value)
    return packed


@dataclass(frozen=True, slots=True)
class Script:
    """A Lua function with all that it needs, as Redis runs it."""

    name: str
    parameters: Sequence[str]
    source: str
    sha1: str

    def encode(self, arguments: Mapping[str, object]) -> list[bytes | int]:
        """The script's ARGV. Raises TypeError unless there is one argument for each parameter."""
        if arguments.keys() != set(self.parameters):
            raise TypeError(f"{self.name} takes {sorted(self.parameters)}, not {sorted(arguments)}")
        values = [arguments[name] for name in self.parameters]
        long: list[bytes | int] = []
        for index, value in enumerate(values):
            if isinstance(value, bytes) and len(value) > _MAX_PACKED_BYTES:
                long += (index + 1, value)
                values[index] = b""
        return [pack(values), *long]


@dataclass(frozen=True, slots=True)
class _Declaration:
    names: frozenset[str]
    code: str
    parameters: Sequence[str]
    flags: str | None  # only a script has them


def script_names() -> list[str]:
    return [name for each in _declarations() if each.flags for name in each.names]


@functools.cache
def load(name: str, absent: tuple[str, ...] = ()) -> Script:
    """Links the script that calls the Lua function `name` with None for `absent` parameters."""
    declarations = _declarations()
    entry = next((each for each in declarations if name in each.names), None)
    if entry is None or entry.flags is None:
        raise LookupError(f"lua/ has no script named {name}")
    code = entry.code
    for parameter in absent:
        code = re.sub(rf"(?m)^  if {parameter} then (?!.*\belse).* end\n", "", code)
    needed, kept = _variables(code) - {name}, [code]
    # Lua lets code use only what precedes it.
    for declaration in reversed(declarations[: declarations.index(entry)]):
        if not needed.isdisjoint(declaration.names):
            needed = (needed | _variables(declaration.code)) - declaration.names
            kept.append(declaration.code)
    constants = sorted(word for word in needed - _REDIS_GLOBALS if word.isupper())
    if unknown := [word for word in constants if word not in _constants]:
        raise LookupError(f"the script {name} uses undefined constants: {', '.join(unknown)}")
    source = "\n".join(
        [
            _SHEBANGS[entry.flags],
            *(f"local {word} = {_constants[word]}" for word in constants),
            *reversed(kept),
            "local values = cmsgpack.unpack(ARGV[1])",
            "for i = 2, #ARGV, 2 do values[tonumber(ARGV[i])] = ARGV[i + 1] end",
            f"return {name}(unpack(values, 1, {len(entry.parameters)}))",
        ]
    )
    sha1 = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
    return Script(name, entry.parameters, source, sha1)


@functools.cache
def _declarations() -> list[_Declaration]:
    folder = resources.files(__package__) / "lua"
    texts = ((folder / f"{name}.lua").read_text("utf-8") for name in _FILES)
    found = [each for text in texts for each in _parse(text)]
    names = [name for each in found for name in each.names]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"lua/ declares these twice: {', '.join(sorted(repeated))}")
    return found


def _parse(text: str) -> Iterator[_Declaration]:
    if stray := re.search(r"(?m)^(?!--).+", _DECLARATION.sub("", text)):
        raise ValueError(f"lua/ may hold only `local` declarations at its top level: {stray[0]}")
    for match in _DECLARATION.finditer(text):
        yield _Declaration(
            names=frozenset(re.findall(r"\w+", match["function"] or match["names"])),
            code=match["code"].rstrip(),
            parameters=re.findall(r"\w+", match["parameters"] or ""),
            flags=match["flags"],
        )


def _variables(code: str) -> set[str]:
    return set(_VARIABLE.findall(_NOT_CODE.sub(" ", code)))


def _literal(value: Constant) -> str:
    if isinstance(value, struct.Struct):
        return _literal(value.format[0] + "".join(_lua_fields(value.format[1:])))
    if isinstance(value, str):
        return _literal(value.encode())
    if isinstance(value, bytes):
        escaped = re.sub(rb"[^\w :<>()]", lambda byte: b"\\%03d" % byte[0][0], value)
        return f"'{escaped.decode()}'"
    if isinstance(value, int | float):
        return str(value + 0)  # the sum is a plain number, even for an IntEnum
    return "{" + ", ".join(map(_literal, value)) + "}"


def _lua_fields(layout: str) -> Iterator[str]:
    for count, code in re.findall(r"(\d*)(\D)", layout):
        yield f"c{count or 1}" if code == "s" else _LUA_FORMATS[code] * int(count or 1)
