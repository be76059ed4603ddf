#!/bin/sh
# Usage: conda-forge.sh NAME PACKAGE...
# Prints the folder of the packages' programs. The first run installs them in the cache, under NAME.
set -eu
prefix=${XDG_CACHE_HOME:-$HOME/.cache}/blockagent/$1
shift

if [ ! -e "$prefix/installed" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "micromamba is not on PATH, so these cannot be got from conda-forge: $*" >&2
        exit 1
    fi
    rm -rf "$prefix"
    micromamba create --yes --quiet --prefix "$prefix" --override-channels \
        --channel conda-forge "$@" >&2
    touch "$prefix/installed"
fi
printf '%s\n' "$prefix/bin"
