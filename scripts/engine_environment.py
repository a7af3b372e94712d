"""What the scripts that install an inference engine for the tests have in common."""

import email
import re
import subprocess
import venv
import zipfile
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).parents[1]


class Environment:
    """A new virtual environment in `directory`, which keeps its wheels in `downloads`."""

    def __init__(self, directory: Path, downloads: Path) -> None:
        venv.create(directory, with_pip=True, symlinks=True)
        self._python, self._downloads = directory / "bin" / "python", downloads
        (self.packages,) = directory.glob("lib/python*/site-packages")

    def download(self, requirement: str, sha256: str | None) -> Path:
        listing = self._downloads / "requirement.txt"  # pip takes a hash only from a file
        listing.write_text(f"{requirement} --hash=sha256:{sha256}" if sha256 else requirement)
        earlier = set(self._downloads.iterdir())
        self._pip(
            "download", "--no-deps", "--only-binary=:all:", "-d", self._downloads, "-r", listing
        )
        (wheel,) = set(self._downloads.iterdir()) - earlier
        return wheel

    def install(
        self, wheel: Path, *, without: str, more: Iterable[str] = (), constraints: Path | None
    ) -> None:
        """Install tensortap and `wheel`, but not its requirements that begin with `without`."""
        with zipfile.ZipFile(wheel) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
            listed = email.message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])
        unwanted = re.compile(f"{without}|.*extra ==", re.IGNORECASE)
        wanted = (one for one in listed if not unwanted.match(one))
        pinned = ["install", "--no-compile", *(["-c", constraints] if constraints else [])]
        self._pip(*pinned, *more, *wanted, "-e", f"{ROOT}[cpu,collector]")
        self._pip(*pinned, "--no-deps", wheel)

    def compile(self) -> None:
        """On every core, unlike pip. A few files are for newer Pythons, so it may fail."""
        compiling = ["-W", "ignore", "-m", "compileall", "-qq", "-j", "0", "-x", "/tests/"]
        subprocess.run([self._python, *compiling, self.packages], check=False)

    def _pip(self, *arguments: str | Path) -> None:
        quiet = ["--quiet", "--disable-pip-version-check"]
        subprocess.run([self._python, "-m", "pip", *quiet, *arguments], check=True)
