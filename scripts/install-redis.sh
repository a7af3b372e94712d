#!/bin/sh
# Installs redis-server unless PATH has one: with apt, else from conda-forge, else with Homebrew.
set -eu

have() { command -v "$1" >/dev/null 2>&1; }

with_apt() {
    have apt-get || return 1
    if [ "$(id -u)" -eq 0 ]; then
        sudo=
        echo "redis-server is missing. Installing it with: apt-get install redis-server"
    elif have sudo; then
        sudo=sudo
        echo "redis-server is missing. Installing it as root with: sudo apt-get install redis-server"
    else
        return 1
    fi
    echo "The package also enables a Redis service, which tensortap does not use."
    # One unreachable source fails the update, and need not stop the install.
    $sudo apt-get update -qq || true
    $sudo env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends redis-server >/dev/null
}

with_conda() {
    for conda in micromamba mamba conda; do
        have "$conda" || continue
        echo "redis-server is missing. Installing it from conda-forge into .tools/redis."
        "$conda" create -y -q -p "$PWD/.tools/redis" --override-channels -c conda-forge \
            redis-server >/dev/null || continue
        return 0
    done
    return 1
}

with_homebrew() {
    have brew || return 1
    echo "redis-server is missing. Installing it with: brew install redis"
    brew install redis
}

# make, and anyone who activates .venv, has .venv/bin on PATH.
link_into_venv() { ln -sf ../../.tools/redis/bin/redis-server .venv/bin/redis-server; }

if have redis-server; then
    exit 0
elif [ -x .tools/redis/bin/redis-server ]; then
    link_into_venv
elif with_apt; then
    exit 0
elif with_conda; then
    link_into_venv
elif ! with_homebrew; then
    echo "Could not install redis-server with apt, conda or Homebrew. Install it, put it on PATH and try again." >&2
    exit 1
fi
