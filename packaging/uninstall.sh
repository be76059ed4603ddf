#!/bin/sh
# Usage: uninstall.sh PREFIX [DESTDIR]
# Removes what install.sh installed. It unmounts nothing, and leaves volumes and an edited config.
set -eu
prefix=$1 destdir=${2:-}
top=$destdir$prefix

fail() {
    echo "$1" >&2
    exit 1
}

case $prefix in
'' | *[!A-Za-z0-9/._+-]* | [!/]*) fail "PREFIX must be the plain absolute path that make install was given" ;;
esac

# The program goes last, so that a run that was cut short can be repeated.
agent=$top/bin/blockagent
if [ ! -e "$agent" ]; then
    echo "blockagent is not installed beneath $top. If it is elsewhere, give that PREFIX."
    exit 0
fi

if [ -z "$destdir" ]; then
    # The package manager and the unit may each spell the path another way, as /bin for /usr/bin.
    real=$(realpath "$agent")
    if dpkg-query --search "$real" >/dev/null 2>&1 || rpm --query --file "$real" >/dev/null 2>&1; then
        fail "$agent belongs to a package; remove that with apt or dnf"
    fi
    # The units that systemd uses may be those of another install.
    started=$(systemctl cat blockagent.service 2>/dev/null | sed -n 's/^ExecStart=//p' | head -n 1)
    if [ -n "$started" ] && [ "$(realpath -m "$started")" = "$real" ]; then
        systemctl stop 'blockagent-csi@*.service' blockagent.socket blockagent.service
        systemctl --quiet disable blockagent.service blockagent-csi@.service
    fi
fi

# A package's agent reads the same config, and would run on other settings without it.
config=$destdir/etc/blockagent/config.toml packaged=$destdir/usr/bin/blockagent
if [ ! -L "$config" ] && cmp -s "$config" "$top/share/blockagent/config.toml" &&
    { [ ! -e "$packaged" ] || [ "$(realpath "$packaged")" = "$(realpath "$agent")" ]; }; then
    rm "$config"
elif [ -e "$config" ]; then
    echo "Kept $config."
fi

while read -r file; do
    rm -f "$top/$file"
done <<'END'
lib/systemd/system/blockagent.service
lib/systemd/system/blockagent.socket
lib/systemd/system/blockagent-csi@.service
lib/sysusers.d/blockagent.conf
lib/tmpfiles.d/blockagent.conf
lib/udev/rules.d/12-blockagent.rules
share/blockagent/config.toml
share/man/man8/blockagent.8.gz
share/man/man8/blockagent-csi.8.gz
share/man/man5/blockagent.toml.5.gz
share/man/man1/blockctl.1.gz
share/bash-completion/completions/blockctl
share/zsh/site-functions/_blockctl
share/fish/vendor_completions.d/blockctl.fish
share/doc/blockagent/copyright
bin/blockctl
bin/blockagent-csi
bin/blockagent
END
rmdir "$top/share/blockagent" "$top/share/doc/blockagent" "$destdir/etc/blockagent" 2>/dev/null || true

if [ -z "$destdir" ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    udevadm control --reload 2>/dev/null || true
fi

if [ -d "$destdir/var/lib/blockagent" ]; then
    echo "Kept $destdir/var/lib/blockagent, and every volume."
fi
for unit in "$destdir"/etc/systemd/system/blockagent-mount@*.service; do
    if [ -e "$unit" ]; then
        printf 'Kept %s. It will fail at boot until blockagent is installed again.\n' "$unit"
    fi
done
