#!/bin/sh
# Creates .venv with $PYTHON, or else with the first Python on PATH that is new enough.
set -eu

if [ -x .venv/bin/python ] && .venv/bin/python -m ensurepip --default-pip >/dev/null 2>&1; then
    exit 0 # It was there and only lacked pip, as those of uv do.
fi

for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
        echo "Creating .venv with $("$python" --version)."
        exec "$python" -m venv .venv
    fi
done

echo "tensortap needs Python 3.11 or newer. Install it, or name it: make PYTHON=/path/to/python3" >&2
exit 1
