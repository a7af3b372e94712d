"""Reading a secret from a file of its own, as Kubernetes and systemd provide them."""

from pathlib import Path

_MAX_SECRET_BYTES = 65_536


def read_secret(path: Path) -> str:
    """The text of a file that holds a secret. Raise `ValueError`, which never quotes it."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_SECRET_BYTES + 1)
        text = content.decode("utf-8-sig").strip()
    except OSError as error:
        # Without the path, in case the secret itself was given in its place.
        raise ValueError(f"cannot read the file: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError("the file is not UTF-8 text; save it as UTF-8") from None
    if len(content) > _MAX_SECRET_BYTES:
        raise ValueError(f"the file is longer than {_MAX_SECRET_BYTES} bytes")
    if not text:
        raise ValueError("the file is empty")
    return text
