#!/bin/sh
# Prints a PATH with the Kubernetes programs on it: this one, if it has them all, or else one that
# leads to a copy from conda-forge, which the first run installs.
set -eu
version=1.34
cache=${XDG_CACHE_HOME:-$HOME/.cache}/blockagent/kubernetes-$version

missing=
for program in etcd kube-apiserver kube-controller-manager kube-scheduler kubectl kubelet; do
    command -v $program >/dev/null || missing="$missing $program"
done
if [ -z "$missing" ]; then
    printf '%s\n' "$PATH"
    exit
fi

if [ ! -e "$cache/installed" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "The Kubernetes tests need these on PATH:$missing" >&2
        echo "Install them, or install micromamba, which then gets them from conda-forge." >&2
        exit 1
    fi
    rm -rf "$cache"
    micromamba create --yes --quiet --prefix "$cache" --override-channels --channel conda-forge \
        etcd kubernetes-server=$version kubernetes-node=$version kubernetes-client=$version >&2
    touch "$cache/installed"
fi
printf '%s\n' "$cache/bin:$PATH"
