"""What earlier relays left in the spool. It counts against this one's bound until it is delivered.

Otherwise each restart during an outage would add a full spool to the disk.
"""

import contextlib
import os
from pathlib import Path

from tensortap.delivery.spool import files
from tensortap.delivery.spool.directory import Directory, Root, directories


class Leftovers:
    """Make it before the adopter starts, which would hold their locks. Raises OSError."""

    def __init__(self, root: Root, route: str) -> None:
        self._sizes: dict[Path, dict[str, int]] = {}
        for found in directories(root.path):
            is_ours = found.keep and (root.chosen or found.route == route)
            if is_ours and (directory := Directory.claim(found.path)):
                try:
                    self._sizes[found.path] = {
                        file.path.name: files.footprint(file.path.lstat().st_size)
                        for file in files.listed(found.path)
                    }
                finally:
                    directory.release()

    def measure(self) -> tuple[int, int]:
        """Return the batches that remain, and their bytes."""
        for path, sizes in self._sizes.items():
            if sizes:
                names: list[str] = []
                with contextlib.suppress(FileNotFoundError):
                    names = os.listdir(path)
                self._sizes[path] = {name: sizes[name] for name in names if name in sizes}
        remaining = [size for sizes in self._sizes.values() for size in sizes.values()]
        return len(remaining), sum(remaining)
