#!/bin/sh
# Prints a PATH with the Kubernetes programs and Helm on it. Those that this one lacks come from
# conda-forge, and the first run installs them.
set -eu
version=1.34
helm_version=4
cache=${XDG_CACHE_HOME:-$HOME/.cache}/blockagent
path=$PATH

# provide FOLDER PROGRAMS PACKAGE...: unless PATH has all of the programs, adds the packages to it.
provide() {
    prefix=$cache/$1
    missing=
    for program in $2; do
        command -v "$program" >/dev/null || missing="$missing $program"
    done
    shift 2
    [ -n "$missing" ] || return 0

    if [ ! -e "$prefix/installed" ]; then
        if ! command -v micromamba >/dev/null; then
            echo "The Kubernetes tests need these on PATH:$missing" >&2
            echo "Install them, or install micromamba, which then gets them from conda-forge." >&2
            exit 1
        fi
        rm -rf "$prefix"
        micromamba create --yes --quiet --prefix "$prefix" --override-channels \
            --channel conda-forge "$@" >&2
        touch "$prefix/installed"
    fi
    path=$prefix/bin:$path
}

provide kubernetes-$version \
    "etcd kube-apiserver kube-controller-manager kube-scheduler kubectl kubelet" \
    etcd kubernetes-server=$version kubernetes-node=$version kubernetes-client=$version
provide helm-$helm_version helm kubernetes-helm=$helm_version
printf '%s\n' "$path"
