#!/bin/sh
# Usage: image.sh amd64|arm64 KERNEL MORE_PACKAGES
# Builds the guest in the current folder, as root: root.img, vmlinuz and initrd.
# The kernel is that of the package or metapackage linux-image-KERNEL.
# The cache is keyed by this text and the arguments, so any edit makes a new image.
set -eu
architecture=$1
export KERNEL_PACKAGE="linux-image-$2"

packages=systemd,systemd-sysv,udev,dbus,kmod,mount,procps,iproute2,socat,busybox-static
packages=$packages,e2fsprogs,xfsprogs,fdisk,dmsetup,lvm2,cryptsetup-bin,$3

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
download_kernel='export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
    image=$(apt-cache depends "$KERNEL_PACKAGE" | sed -n "s/ *Depends: linux-image/linux-image/p")
    apt-get download "${image:-$KERNEL_PACKAGE}"'
bootstrap() {
    mmdebstrap --architectures="$architecture" --include="$packages" \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
        --dpkgopt=force-unsafe-io "$@" "$release" root sources.list
}
if [ "$architecture" = amd64 ]; then
    bootstrap --variant=essential --customize-hook="$download_kernel"
else
    # This machine cannot run the packages' scripts, so the guest installs them at a first boot.
    # shellcheck disable=SC2016 # mmdebstrap's shell expands the hook.
    bootstrap --variant=extract --include='?essential' --include=usr-is-merged \
        --setup-hook='for dir in bin lib sbin; do mkdir -p root/usr/$dir; ln -s usr/$dir root; done' \
        --extract-hook="$download_kernel; mkdir root/debs; cp root/var/cache/apt/archives/*.deb root/debs"
fi
dpkg-deb --extract linux-image-*.deb kernel
mv kernel/boot/vmlinuz-* vmlinuz
mv "$(find kernel -type d -path '*/lib/modules')" root/usr/lib/
version=$(ls root/usr/lib/modules)
depmod --basedir root "$version"

mkdir -p early/dev early/root
cp root/bin/busybox early/
modprobe --dirname root --config /dev/null --set-version "$version" --show-depends \
    --all virtio_pci virtio_blk ext4 | awk '$1 == "insmod" && !seen[$2]++ { print $2 }' >early/modules
while read -r module; do cp "$module" early/; done <early/modules
cat >early/init <<'END'
#!/busybox sh
/busybox mount -t devtmpfs dev /dev
while read -r module; do /busybox insmod "/${module##*/}"; done </modules
until [ -b /dev/vda ]; do /busybox sleep 0.1; done
/busybox mount -t ext4 /dev/vda /root
exec /busybox switch_root /root "${start:-/sbin/init}"
END
chmod +x early/init
(cd early && find . | cpio --quiet -o -H newc) >initrd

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
configure='systemd-machine-id-setup
systemctl enable lab.service
[ ! -e /usr/bin/containerd ] || systemctl disable containerd.service
systemctl mask getty.target serial-getty@.service timers.target e2scrub_reap.service \
    systemd-logind.service systemd-random-seed.service systemd-pstore.service ldconfig.service'

make_root_image() {
    mke2fs -q -t ext4 -E lazy_itable_init=0,lazy_journal_init=0 -d root root.img 16G
}
if [ "$architecture" = amd64 ]; then
    chroot root sh -ec "$configure"
    make_root_image
else
    cat >root/first-boot <<END
#!/bin/sh -e
export PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive
mount -t proc proc /proc
mount -t devtmpfs dev /dev
dpkg --install --force-depends /debs/base-passwd_*.deb /debs/mawk_*.deb
dpkg --unpack --force-depends /debs/*.deb
dpkg --configure --pending
$configure
rm -r /debs
sync
echo The first boot is complete.
busybox poweroff -f
END
    chmod +x root/first-boot
    make_root_image
    timeout --foreground 1h qemu-system-aarch64 -machine virt -cpu neoverse-n1 -smp 2 -m 1024 \
        -nodefaults -nic none -display none -no-reboot -serial file:first-boot.log \
        -kernel vmlinuz -initrd initrd -append 'quiet panic=-1 norandmaps start=/first-boot' \
        -drive if=virtio,cache=unsafe,format=raw,file=root.img -device virtio-rng
    grep -q '^The first boot is complete' first-boot.log || { tail -n 60 first-boot.log >&2; exit 1; }
fi
rm -rf root kernel early linux-image-*.deb sources.list
