#!/bin/sh
# Usage: package.sh deb|rpm PROGRAMS OUT
# Packages the programs in the folder PROGRAMS, in the folder OUT. Prints the package's path.
# Programs for another architecture need HOST_PROGRAMS, which install.sh describes.
set -eu
format=$1
programs=$(realpath "$2")
mkdir -p "$3"
out=$(realpath "$3")
here=$(realpath "$(dirname "$0")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
umask 022

tree=$work/tree
"$here/install.sh" "$programs" /usr "$tree"
version=$("${HOST_PROGRAMS:-$programs}/blockagent" --version | cut -d ' ' -f 2 | tr - '~')

# Debug builds are large, and only tests install them.
case $programs in
*/debug) deb_compression=none rpm_payload=w0.gzdio ;;
*) deb_compression=xz rpm_payload=w6.xzdio ;;
esac

need() {
    command -v "$1" >/dev/null || { echo "$1 is missing; install $2" >&2; exit 1; }
}

need readelf binutils
case $(LC_ALL=C readelf --file-header "$programs/blockagent") in
*X86-64*) deb_architecture=amd64 rpm_architecture=x86_64 ;;
*AArch64*) deb_architecture=arm64 rpm_architecture=aarch64 ;;
*) echo "$programs/blockagent is for neither x86-64 nor arm64" >&2; exit 1 ;;
esac

make_rpm() {
    need rpmbuild rpm
    name=blockagent-$version-1.$rpm_architecture.rpm
    rpmbuild -bb --quiet --target $rpm_architecture \
        --define "_topdir $work/rpm" --define "_rpmdir $out" \
        --define "_build_name_fmt $name" --define "_binary_payload $rpm_payload" \
        --define "_sourcedir $here" --define "tree $tree" --define "package_version $version" \
        "$here/blockagent.spec" >&2
}

make_deb() {
    need dpkg-deb dpkg
    name=blockagent_${version}_$deb_architecture.deb
    # Debian's zsh looks for a package's completions under this name.
    mv "$tree/usr/share/zsh/site-functions" "$tree/usr/share/zsh/vendor-completions"
    # As a conffile, it would be replaced at an upgrade if unedited, and cause a prompt if edited.
    rm "$tree/etc/blockagent/config.toml"
    glibc=$(objdump -p "$tree"/usr/bin/* | grep -o 'GLIBC_[0-9.]*[0-9]' | sort -V | tail -n 1)
    size=$(du -sk "$tree" | cut -f 1)
    mkdir "$tree/DEBIAN"
    sed -e "s/@VERSION@/$version/; s/@ARCH@/$deb_architecture/; s/@SIZE@/$size/" \
        -e "s/@GLIBC@/${glibc#GLIBC_}/" "$here/deb/control" >"$tree/DEBIAN/control"
    (cd "$tree" && find usr -type f -exec md5sum {} + | sort -k 2) >"$tree/DEBIAN/md5sums"
    install -m 755 -t "$tree/DEBIAN" "$here/deb/postinst" "$here/deb/prerm" "$here/deb/postrm"
    install -m 755 "$here/check-uid.sh" "$tree/DEBIAN/preinst"
    dpkg-deb --root-owner-group -Z$deb_compression --build "$tree" "$out/$name" >/dev/null
}

case $format in
deb) make_deb ;;
rpm) make_rpm ;;
*) echo "the format must be deb or rpm, not $format" >&2; exit 1 ;;
esac
echo "$out/$name"
