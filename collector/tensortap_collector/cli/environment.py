"""Which packages of an extra this Python environment lacks, and how to install them."""

import json
import shlex
from importlib.metadata import distribution
from importlib.util import find_spec
from urllib.parse import unquote, urlsplit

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
