#!/bin/sh
# Builds the guest in the current folder, as root: root.img, vmlinuz and initrd.
# The cache is keyed by this text, so any edit makes a new image.
set -eu

packages=systemd,systemd-sysv,udev,dbus,kmod,mount,procps,iproute2,socat,busybox-static
packages=$packages,e2fsprogs,xfsprogs,fdisk,dmsetup,lvm2,cryptsetup-bin,mdadm,strace,containerd,runc

# The guest is this machine's own Debian release, so that programs built here run in it.
release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
list_sources() {
    # shellcheck disable=SC2016 # These are apt's fields, not the shell's.
    apt-get indextargets --format 'deb $(REPO_URI) $(RELEASE) main' \
        'Origin: Debian' 'Component: main' 'Identifier: Packages' | sort -u
}
[ -n "$(list_sources)" ] || apt-get update
list_sources >sources.list
if [ ! -s sources.list ]; then
    echo "apt has no Debian source; the guest can only be built on Debian" >&2
    exit 1
fi

# The kernel is only unpacked: installing it would bring in and run an initramfs builder.
# shellcheck disable=SC2016 # mmdebstrap's shell expands the hook.
mmdebstrap --variant=essential --include="$packages" \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt=force-unsafe-io \
    --customize-hook='export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
        apt-get download $(apt-cache depends linux-image-cloud-amd64 | sed -n "s/ *Depends: //p")' \
    "$release" root sources.list
dpkg-deb --extract linux-image-*.deb kernel
mv kernel/boot/vmlinuz-* vmlinuz
mv "$(find kernel -type d -path '*/lib/modules')" root/usr/lib/
version=$(ls root/usr/lib/modules)
chroot root depmod "$version"

mkdir -p early/dev early/root
cp root/bin/busybox early/
chroot root modprobe --set-version "$version" --show-depends --all virtio_pci virtio_blk |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }' >early/modules
while read -r module; do cp "root$module" early/; done <early/modules
cat >early/init <<'END'
#!/busybox sh
/busybox mount -t devtmpfs dev /dev
while read -r module; do /busybox insmod "/${module##*/}"; done </modules
until [ -b /dev/vda ]; do /busybox sleep 0.1; done
/busybox mount -t ext4 /dev/vda /root
exec /busybox switch_root /root /sbin/init
END
chmod +x early/init
(cd early && find . | ./busybox cpio -o -H newc) >initrd

# The second disk holds what changes from build to build: the relay and the package.
mkdir root/lab root/extra
cat >root/etc/systemd/system/lab.service <<'END'
[Unit]
After=dbus.service systemd-udevd.service
Wants=dbus.service

[Service]
ExecStartPre=mount -t ext4 -o ro /dev/vdb /lab
ExecStart=/lab/guest-relay
StandardOutput=journal+console
OOMScoreAdjust=-500
TasksMax=infinity

[Install]
WantedBy=multi-user.target
END
echo guest >root/etc/hostname
echo '127.0.0.1 localhost guest' >root/etc/hosts
: >root/etc/resolv.conf
echo virtio_console >root/etc/modules-load.d/lab.conf
chroot root systemd-machine-id-setup
chroot root systemctl enable lab.service
chroot root systemctl disable containerd.service
chroot root systemctl mask getty.target serial-getty@.service timers.target e2scrub_reap.service \
    systemd-logind.service systemd-random-seed.service systemd-pstore.service ldconfig.service

mke2fs -q -t ext4 -E lazy_itable_init=0,lazy_journal_init=0 -d root root.img 16G
rm -rf root kernel early linux-image-*.deb sources.list
