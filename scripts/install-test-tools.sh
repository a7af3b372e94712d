#!/bin/sh
# Installs the programs that some tests drive: Chromium and Prometheus with apt, and Helm, Compose
# and Valkey from conda-forge. Where that is not possible it says so, and those tests skip.
set -eu

have() { command -v "$1" >/dev/null 2>&1; }

with_apt() {
    have apt-get && [ "$(id -u)" -eq 0 ] || return 1
    echo "Installing with apt-get: $*"
    # One unreachable source fails the update, and need not stop the install.
    apt-get update -qq || true
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

with_conda() {
    for conda in micromamba mamba conda; do
        have "$conda" || continue
        echo "Installing from conda-forge into .tools/test: $*"
        "$conda" create -y -q -p "$PWD/.tools/test" --override-channels -c conda-forge "$@" \
            >/dev/null && return 0
    done
    return 1
}

missing=
have chromium || missing="chromium fonts-dejavu-core"
have promtool || missing="$missing prometheus"
# shellcheck disable=SC2086
[ -z "$missing" ] || with_apt $missing || echo "Some tests skip without these packages: $missing" >&2

if have helm && have docker-compose && have valkey-server; then
    exit 0
elif [ -d .tools/test/bin ] || with_conda kubernetes-helm docker-compose valkey-server; then
    # make, and anyone who activates .venv, has .venv/bin on PATH.
    for program in helm docker-compose valkey-server; do
        ln -sf "../../.tools/test/bin/$program" ".venv/bin/$program"
    done
else
    echo "Some tests skip without helm, docker-compose and valkey-server." >&2
fi
