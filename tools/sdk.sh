#!/usr/bin/env bash
# Builds the SDK folder: tools/sdk.sh [FOLDER]. The default is target/sdk. It must not exist yet.
# To cross-compile, set CARGO_BUILD_TARGET, and name this system's own rushlight in HOST_COMMAND.
set -euo pipefail
sdk=${1:-$(dirname "$0")/../target/sdk}
if [ -e "$sdk" ]; then
    echo "error: $sdk is already there" >&2
    exit 1
fi
mkdir -p "$sdk"
sdk=$(cd "$sdk" && pwd)
trap 'rm -r "$sdk"' EXIT
cd "$(dirname "$0")/.."
release=${CARGO_TARGET_DIR:-target}/${CARGO_BUILD_TARGET:-}/release

# MinGW's own import library is in a form that not every version of Microsoft's linker reads.
write_import_library() {
    local exports=$sdk/lib/rushlight.def tools
    if [ -e "$release/rushlight.dll.lib" ]; then
        cp "$release/rushlight.dll.lib" "$sdk/lib"
        return
    fi
    tools=$(dirname "$(rustc --print target-libdir)")/bin
    echo "LIBRARY rushlight.dll EXPORTS" >"$exports"
    sed -nE 's/^(NvigiResult|const char\*) ((nvigi|rushlight)[A-Za-z]+)\(.*/\2/p' include/rushlight.h >>"$exports"
    "$tools/rust-lld" -flavor link /lib /machine:x64 "/def:$exports" "/out:$sdk/lib/rushlight.dll.lib"
    rm "$exports"
}

copy_library() {
    local library api
    library=$(ls "$release"/{librushlight.so,librushlight.dylib,rushlight.dll} 2>/dev/null || true)
    cp "$library" "$sdk/lib"
    if [ "${library##*.}" = dll ]; then
        write_import_library
    fi
    # NVIDIA's core tells plugins apart by their files, and links would share one loaded image.
    for api in cpu cuda vulkan d3d12; do
        cp "$library" "$sdk/plugins/nvigi.plugin.sd.ggml.$api.${library##*.}"
    done
}

write_pkg_config() {
    local name=rushlight
    [ ! -e "$sdk/lib/rushlight.dll" ] || name=rushlight.dll
    cat >"$sdk/lib/pkgconfig/rushlight.pc" <<EOF
prefix=\${pcfiledir}/../..

Name: rushlight
Description: A fast diffusion engine for games and apps
Version: $(cargo pkgid | sed 's/.*[#@]//')
Cflags: -I\${prefix}/include
Libs: -L\${prefix}/lib -l$name
EOF
}

copy_command() {
    local shell
    if [ -e "$release/rushlight.exe" ]; then
        cp "$release/rushlight.exe" "$sdk/bin"
    else
        cp "$release/rushlight" "$sdk/bin"
    fi
    for shell in bash zsh fish powershell; do
        "${HOST_COMMAND:-$sdk/bin/rushlight}" completions "$shell" >"$sdk/completions/rushlight.$shell"
    done
}

copy_licenses() {
    local registry=${CARGO_HOME:-$HOME/.cargo}/registry/src
    local name version crate file
    cp LICENSE-* assets/vocabularies/LICENSE-CLIP "$sdk/licenses"
    cp assets/vocabularies/README.md "$sdk/licenses/vocabularies.md"
    cargo tree --locked --edges normal --prefix none --format '{p} {l}' |
        sed 's/ (\*)$//' |
        grep -v '^rushlight ' |
        sort -u >"$sdk/licenses/crates.txt"
    while read -r name version _; do
        crate=$name-${version#v}
        for file in "$registry"/*/"$crate"/{LICEN[CS]E,COPYING,NOTICE,license}*; do
            if [ -f "$file" ]; then
                cp "$file" "$sdk/licenses/crates/$crate-${file##*/}"
            fi
        done
        # That of a C library within the crate.
        for file in "$registry"/*/"$crate"/*/COPYING; do
            if [ -f "$file" ]; then
                cp "$file" "$sdk/licenses/crates/$crate-library-COPYING"
            fi
        done
    done <"$sdk/licenses/crates.txt"
}

cargo build --release --locked
mkdir -p "$sdk"/{bin,lib/pkgconfig,plugins,completions,examples,licenses/crates}
copy_library
write_pkg_config
copy_command
cp -r include cmake docs README.md CHANGELOG.md "$sdk"
cp -r examples/{c,cpp,csharp,CMakeLists.txt} "$sdk/examples"
cp -r integrations/unity "$sdk"
rm -r "$sdk/unity/Tests~"
copy_licenses
trap - EXIT
echo "wrote $sdk"
