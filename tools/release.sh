#!/usr/bin/env bash
# Builds the release archives in target/archives: tools/release.sh [native] [windows]
# `native` is for this system, and `windows` cross-compiles on Debian. The default is both.
set -euo pipefail
cd "$(dirname "$0")/.."
archives=$PWD/target/archives
version=$(cargo pkgid | sed 's/.*[#@]//')
mkdir -p "$archives"

# pack TARGET: the SDK folder, and its archive.
pack() {
    local name=rushlight-$version-$1
    rm -rf "${archives:?}/$name"
    tools/sdk.sh "$archives/$name"
    case $1 in
    *-windows-gnu)
        # MinGW's runtime is linked in.
        cp /usr/share/doc/mingw-w64-common/copyright "$archives/$name/licenses/mingw-w64.txt"
        ;;
    esac
    case $1 in
    *-windows-*) (cd "$archives" && cmake -E tar cf "$name.zip" --format=zip "$name") ;;
    *) tar -C "$archives" -czf "$archives/$name.tar.gz" "$name" ;;
    esac
    rm -r "${archives:?}/$name"
}

native() {
    pack "$(rustc --print host-tuple)"
}

windows() (
    cargo build --release --locked
    export HOST_COMMAND=${CARGO_TARGET_DIR:-target}/release/rushlight
    . tools/windows_toolchain.sh
    packages cmake
    CARGO_BUILD_TARGET=$windows_target pack "$windows_target"
)

[ $# -gt 0 ] || set -- native windows
for system; do
    case $system in
    native | windows) "$system" ;;
    *) echo "usage: $0 [native] [windows]" >&2 && exit 2 ;;
    esac
done
ls "$archives"/rushlight-*
