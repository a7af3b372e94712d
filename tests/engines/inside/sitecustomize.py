"""With RENAME=package:name, that package is imported as if a release had changed the name.

With FORK=1, children are forked. On a CPU, vLLM overwrites its own variable for that with "spawn".
"""

import multiprocessing
import os
import re
from importlib.machinery import SourceFileLoader


def _rename(package, name):
    word, get_code = re.compile(rf"\b{name}\b".encode()), SourceFileLoader.get_code

    def renamed_code(loader, module):
        if module.partition(".")[0] == package:
            source, count = word.subn(rb"\g<0>_moved", loader.get_data(loader.path))
            if count:
                return loader.source_to_code(source, loader.path)
        return get_code(loader, module)

    SourceFileLoader.get_code = renamed_code


if wanted := os.environ.get("RENAME"):
    _rename(*wanted.split(":"))
if os.environ.get("FORK"):
    _forking = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda method=None: _forking
