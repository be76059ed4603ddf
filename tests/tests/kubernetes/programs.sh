#!/bin/sh
# Prints a PATH with the Kubernetes programs and Helm on it. Those that this one lacks come from
# conda-forge, and the first run installs them.
set -eu
version=1.34
helm_version=4
path=$PATH

# provide NAME PROGRAMS PACKAGE...: unless PATH has all of the programs, adds the packages to it.
provide() {
    name=$1
    missing=
    for program in $2; do
        command -v "$program" >/dev/null || missing="$missing $program"
    done
    shift 2
    [ -n "$missing" ] || return 0

    if ! programs=$("$(dirname "$0")/../../conda-forge.sh" "$name" "$@"); then
        echo "The Kubernetes tests need these on PATH:$missing" >&2
        echo "Install them, or micromamba, which then gets them from conda-forge." >&2
        exit 1
    fi
    path=$programs:$path
}

provide kubernetes-$version \
    "etcd kube-apiserver kube-controller-manager kube-scheduler kubectl kubelet" \
    etcd kubernetes-server=$version kubernetes-node=$version kubernetes-client=$version
provide helm-$helm_version helm kubernetes-helm=$helm_version
printf '%s\n' "$path"
