"""What commands can use without any extra: missing packages, unread variables, and safe text."""

import difflib
import json
import os
import re
import shlex
from importlib.metadata import distribution
from importlib.util import find_spec
from urllib.parse import unquote, urlsplit

from tensortap_collector.cli.variables import AGENT_NAMES

_COLLECTOR = (
    "grpc",
    "grpc_health",
    "httptools",
    "httpx",
    "jinja2",
    "msgpack",
    "prometheus_client",
    "pydantic_settings",
    "re2",
    "redis",
    "rich",
    "starlette",
    "typer",
    "uvicorn",
    "uvloop",
    "xxhash",
    "zstandard",
)
_PACKAGES = {"collector": _COLLECTOR, "demo": (*_COLLECTOR, "torch", "transformers")}


def missing_packages(extra: str) -> list[str]:
    return [name for name in _PACKAGES[extra] if find_spec(name) is None]


def explain_missing(extra: str) -> str:
    return f"tensortap: this command needs the {extra} extra: {install_command(extra)}"


def install_command(extra: str) -> str:
    return f"pip install {_requirement(extra)}"


def _requirement(extra: str) -> str:
    """The extra, from wherever this copy was installed from (PEP 610). A bare name would send
    pip to an index, where it may be someone else's package."""
    origin = json.loads(distribution("tensortap").read_text("direct_url.json") or "{}")
    if "url" not in origin:
        return shlex.quote(f"PATH_TO_TENSORTAP[{extra}]")
    url = origin["url"]
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if origin.get("dir_info", {}).get("editable"):
        return "-e " + shlex.quote(f"{unquote(urlsplit(url).path)}[{extra}]")
    return shlex.quote(f"tensortap[{extra}] @ {url}")


_PREFIX = "TENSORTAP_"
_OF_AGENT = [name.removeprefix(_PREFIX) for name in AGENT_NAMES if name.startswith(_PREFIX)]
_OF_COMMANDS = ("URL", "CA_FILE", "CERT_FILE", "KEY_FILE")
# Kubernetes sets these in every pod for each Service whose name starts with tensortap.
_SERVICE_LINK = re.compile(r"(.*_)?(SERVICE_(HOST|PORT.*)|PORT(_[0-9]+_.*)?)")
_MISTAKEN = {
    "ENDPOINT": "OTEL_EXPORTER_OTLP_ENDPOINT",
    "SERVICE": "OTEL_SERVICE_NAME",
    "SERVICE_NAME": "OTEL_SERVICE_NAME",
}


def unknown_variables() -> list[str]:
    """A sentence for each. They are no error, since a newer version may share the environment."""
    has_servers = not missing_packages("collector")
    known = {*_OF_AGENT, *_OF_COMMANDS, *(_of_servers() if has_servers else ())}
    sentences = []
    for variable in sorted(os.environ):
        name = variable.removeprefix(_PREFIX)
        if name == variable or name in known or _SERVICE_LINK.fullmatch(name):
            continue
        near = difflib.get_close_matches(name.upper(), known, n=1, cutoff=0.75)
        if meant := _MISTAKEN.get(name) or (near and _PREFIX + near[0]):
            sentences.append(f"{variable} is not a setting; did you mean {meant}?")
        elif has_servers:
            sentences.append(f"{variable} is not a setting")
    return sentences


def _of_servers() -> list[str]:
    from tensortap_collector.relay.settings import RelaySettings
    from tensortap_collector.settings import Settings

    fields = {**Settings.model_fields, **RelaySettings.model_fields}
    secrets = [name for name, field in fields.items() if "SecretStr" in str(field.annotation)]
    return [name.upper() for name in (*fields, *(f"{name}_file" for name in secrets))]


# C0 and C1 controls, line separators, the marks that reorder text, and lone surrogates.
_UNSAFE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(value: object, *, lines: bool = False) -> str:
    """`value` with its control characters spelled out. `lines` keeps line breaks and tabs."""
    if lines:
        return "\n".join(printable(line.expandtabs()) for line in re.split("\r?\n", str(value)))
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(value))
