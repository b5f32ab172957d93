#!/usr/bin/env bash
# Builds the SDK folder for this system: tools/sdk.sh [FOLDER]. The default is target/sdk. It must
# not exist yet.
set -euo pipefail
sdk=$(realpath -m "${1:-$(dirname "$0")/../target/sdk}")
cd "$(dirname "$0")/.."
release=${CARGO_TARGET_DIR:-target}/release

copy_library() {
    local library api
    library=$(ls "$release"/{librushlight.so,librushlight.dylib,rushlight.dll} 2>/dev/null || true)
    cp "$library" "$sdk/lib"
    # Windows' import library.
    if [ -e "$library.lib" ]; then
        cp "$library.lib" "$sdk/lib"
    fi
    # NVIDIA's core tells plugins apart by their files, and links would share one loaded image.
    for api in cpu cuda vulkan d3d12; do
        cp "$library" "$sdk/plugins/nvigi.plugin.sd.ggml.$api.${library##*.}"
    done
}

copy_command() {
    local shell
    if [ -e "$release/rushlight.exe" ]; then
        cp "$release/rushlight.exe" "$sdk/bin"
    else
        cp "$release/rushlight" "$sdk/bin"
    fi
    for shell in bash zsh fish powershell; do
        "$sdk/bin/rushlight" completions "$shell" >"$sdk/completions/rushlight.$shell"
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
    done <"$sdk/licenses/crates.txt"
}

if [ -e "$sdk" ]; then
    echo "error: $sdk is already there" >&2
    exit 1
fi
cargo build --release --locked
mkdir -p "$sdk"/{bin,lib,plugins,completions,examples,licenses/crates}
copy_library
copy_command
cp -r include cmake docs README.md "$sdk"
cp -r examples/{c,cpp,csharp,CMakeLists.txt} "$sdk/examples"
copy_licenses
echo "wrote $sdk"
