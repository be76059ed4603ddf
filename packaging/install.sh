#!/bin/sh
# Usage: install.sh PROGRAMS PREFIX [DESTDIR]
# Installs the programs in the folder PROGRAMS, and all that goes with them. Both packages hold
# this tree, but for the config: their scripts copy that from share/blockagent at a first install.
#
# The programs print their own manuals and completions. If they are for another architecture,
# HOST_PROGRAMS names a folder with a build of the same source that runs here.
set -eu
programs=$1 prefix=$2 destdir=${3:-}
host_programs=${HOST_PROGRAMS:-$programs}
here=$(dirname "$0")
units=$here/../systemd
scratch=$(mktemp)
trap 'rm -f "$scratch"' EXIT
umask 022

fail() {
    echo "$1" >&2
    exit 1
}

# put PATH COMMAND...: installs what the command prints, at PATH beneath the prefix.
put() {
    path=$destdir$prefix/$1
    shift
    "$@" >"$scratch"
    case $path in *.gz) gzip -9n <"$scratch" >"$scratch.gz" && mv "$scratch.gz" "$scratch" ;; esac
    install -D -m 644 "$scratch" "$path"
}

# The options come from --help, so that a page cannot fall behind its program.
manual() {
    help2man --no-info --section 8 --source blockagent --include "$here/man/$1.h2m" "$host_programs/$1"
}

config_manual() {
    sed 's/\\/\\e/g; s/-/\\-/g' "$units/config.toml" |
        sed '/^\.EX$/r /dev/stdin' "$here/man/blockagent.toml.5"
}

case $prefix in
*[!A-Za-z0-9/._+-]* | [!/]*) fail "PREFIX goes into systemd units, so it must be a plain absolute path" ;;
esac
command -v help2man >/dev/null || fail "help2man makes the manual pages; install it"
for program in blockagent blockagent-csi blockctl; do
    [ -x "$programs/$program" ] || fail "$programs/$program is missing; run: make build"
done

# Only a first install gets a config. A node that has deleted its own runs on the defaults.
config=$destdir/etc/blockagent/config.toml
if [ ! -e "$destdir$prefix/bin/blockagent" ] && [ ! -e "$config" ] && [ ! -L "$config" ]; then
    install -D -m 644 "$units/config.toml" "$config"
fi

install -D -m 755 -t "$destdir$prefix/bin" \
    "$programs/blockagent" "$programs/blockagent-csi" "$programs/blockctl"

for unit in blockagent.service blockagent.socket blockagent-csi@.service; do
    put "lib/systemd/system/$unit" sed "s|=/usr/bin/|=$prefix/bin/|" "$units/$unit"
done
put lib/sysusers.d/blockagent.conf cat "$units/sysusers.conf"
put lib/tmpfiles.d/blockagent.conf cat "$units/tmpfiles.conf"
# After device-mapper's own 10-dm.rules, and before any rule that probes.
put lib/udev/rules.d/12-blockagent.rules cat "$units/blockagent.rules"
put share/blockagent/config.toml cat "$units/config.toml"

put share/man/man8/blockagent.8.gz manual blockagent
put share/man/man8/blockagent-csi.8.gz manual blockagent-csi
put share/man/man5/blockagent.toml.5.gz config_manual
put share/man/man1/blockctl.1.gz "$host_programs/blockctl" man
put share/bash-completion/completions/blockctl "$host_programs/blockctl" completions bash
put share/zsh/site-functions/_blockctl "$host_programs/blockctl" completions zsh
put share/fish/vendor_completions.d/blockctl.fish "$host_programs/blockctl" completions fish
put share/doc/blockagent/copyright cat "$here/../LICENSE"
