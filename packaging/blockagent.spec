# package.sh defines package_version, and tree, which install.sh has filled. The scriptlets use no
# systemd macro, so that any distribution can build the package.
%global __os_install_post %{nil}
%global _build_id_links none
%global debug_package %{nil}

Name: blockagent
Version: %{package_version}
Release: 1
Summary: Block device agent for Kubernetes nodes
License: Apache-2.0
Requires: systemd, e2fsprogs, xfsprogs
Recommends: cryptsetup, dbus, lvm2

%description
A daemon that finds, formats, mounts, grows and snapshots a node's volumes,
with an unprivileged CSI shim and the blockctl command.

%install
cp -a "%{tree}/." "%{buildroot}"

%pre -f %{_sourcedir}/check-uid.sh

%post
# Only a first install gets a config. An upgrade leaves it as it is, even unedited or deleted.
config=/etc/blockagent/config.toml
if [ "$1" = 1 ] && [ ! -e $config ] && [ ! -L $config ]; then
    install -m 644 /usr/share/blockagent/config.toml $config.new
    mv $config.new $config
fi

systemd-sysusers blockagent.conf
systemd-tmpfiles --create blockagent.conf
if [ "$1" = 1 ]; then
    systemctl --quiet enable blockagent.service
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    udevadm control --reload 2>/dev/null || true
    # The socket stays up, so calls made during a restart wait for the new agent.
    if [ "$1" = 1 ]; then
        systemctl start blockagent.service
    else
        systemctl try-restart blockagent.service 'blockagent-csi@*.service'
    fi || echo "blockagent did not start; see: journalctl -u blockagent" >&2
fi

%preun
# Stopping unmounts nothing, and the package does not own /var/lib/blockagent.
if [ "$1" = 0 ]; then
    if [ -d /run/systemd/system ]; then
        systemctl stop 'blockagent-csi@*.service' blockagent.socket blockagent.service || true
    fi
    systemctl --quiet disable blockagent.service || true
fi

%postun
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
fi

%files
%dir /etc/blockagent
# As a ghost it is neither replaced at an upgrade nor erased with the older package.
%ghost %config(noreplace) /etc/blockagent/config.toml
/usr/bin/*
/usr/lib/systemd/system/*
/usr/lib/sysusers.d/*
/usr/lib/tmpfiles.d/*
/usr/lib/udev/rules.d/*
/usr/share/bash-completion/completions/*
/usr/share/blockagent
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/man/man?/*
%dir /usr/share/doc/blockagent
%license /usr/share/doc/blockagent/copyright
