#!/bin/sh
# Makes the environment $1, with each dependency at the lowest version that pyproject.toml allows
# and that has a wheel for this Python. It has no torch, so it is small.
set -eu

rm -rf "$1"
.venv/bin/python -m venv "$1"
# pip cannot resolve downwards.
"$1/bin/python" -m pip install --quiet --disable-pip-version-check uv
export UV_PYTHON="$1/bin/python"
# uv reads none of pip's settings.
index=${PIP_INDEX_URL:-$("$UV_PYTHON" -m pip config get global.index-url 2>/dev/null || true)}
cert=${PIP_CERT:-$("$UV_PYTHON" -m pip config get global.cert 2>/dev/null || true)}
[ -z "$index" ] || export UV_DEFAULT_INDEX="$index"
[ -z "$cert" ] || export SSL_CERT_FILE="$cert"

"$1/bin/uv" pip install --quiet --resolution lowest-direct --only-binary :all: \
    -r pyproject.toml --extra collector --extra cpu --extra gpu --extra onnx
"$1/bin/uv" pip install --quiet --no-deps -e .
"$1/bin/uv" pip install --quiet -c constraints.txt \
    hypothesis psutil pytest pytest-timeout pytest-xdist trustme
