#!/bin/sh
# Usage: released.sh TARGET_DIR
# Builds the released commit for the upgrade tests, in TARGET_DIR/released: its tree in source, its
# programs in debug, and packages/blockagent.deb and .rpm.
set -eu
commit=906ff44799ef0f80aedd4e0a3b5f1a0450ceb28e
target=$(realpath "$1")
work=$target/released.tmp
cd "$(dirname "$0")/../../.."

if ! git cat-file -e "$commit^{commit}"; then
    echo "The upgrade tests need the released commit, $commit, from git's history." >&2
    echo "Work in a clone, and if it is shallow run: git fetch --unshallow" >&2
    exit 1
fi
rm -rf "$work" "$target/released"
mkdir -p "$work/source" "$work/target/debug" "$work/debug" "$work/packages"
git archive --output "$work/source.tar" $commit
tar -xf "$work/source.tar" -C "$work/source"

# Cargo names a workspace's crates alike wherever it lies, so two trees cannot share a target folder.
# This one starts with a copy of the compiled dependencies, and of nothing that is ours.
(cd "$target/debug" && find .fingerprint build deps -mindepth 1 -maxdepth 1 \
    ! -name '*blockagent*' ! -name '*blockctl*' ! \( -type f ! -name '*.*' \) \
    -exec cp -a --reflink=auto --parents -t "$work/target/debug" {} +)

cd "$work/source"
# With the whole workspace selected, the dependencies get the features that they were compiled with.
CARGO_INCREMENTAL=0 cargo build --locked --target-dir "$work/target" --workspace \
    --bin blockagent --bin blockagent-csi --bin blockctl
for program in blockagent blockagent-csi blockctl; do
    mv "$work/target/debug/$program" "$work/debug"
done

# rpm upgrades only to something newer, and this build may have the same version.
sed -i 's/^Release: 1$/Release: 0/' packaging/blockagent.spec
for format in deb rpm; do
    package=$(packaging/package.sh $format "$work/debug" "$work/packages")
    mv "$package" "$work/packages/blockagent.$format"
done
rm -rf "$work/target" "$work/source.tar"
mv "$work" "$target/released"
