#!/usr/bin/env bash
# Builds the SDK folder for this system: tools/sdk.sh [FOLDER]. The default is target/sdk. It must not exist yet.
set -euo pipefail
sdk=$(realpath -m "${1:-$(dirname "$0")/../target/sdk}")
cd "$(dirname "$0")/.."
[ ! -e "$sdk" ] || { echo "error: $sdk is already there" >&2; exit 1; }
cargo build --release --locked
built=${CARGO_TARGET_DIR:-target}/release
mkdir -p "$sdk"/{bin,lib,plugins,completions,examples,licenses/crates}

library=$(ls "$built"/{librushlight.so,librushlight.dylib,rushlight.dll} 2>/dev/null || true)
cp "$library" "$sdk/lib"
[ ! -e "$library.lib" ] || cp "$library.lib" "$sdk/lib"
# NVIDIA's core tells plugins apart by their files, and links would share one image.
for api in cpu cuda vulkan d3d12; do cp "$library" "$sdk/plugins/nvigi.plugin.sd.ggml.$api.${library##*.}"; done
if [ -e "$built/rushlight.exe" ]; then cp "$built/rushlight.exe" "$sdk/bin"; else cp "$built/rushlight" "$sdk/bin"; fi
for shell in bash zsh fish powershell; do "$sdk/bin/rushlight" completions $shell >"$sdk/completions/rushlight.$shell"; done
cp -r include cmake docs README.md "$sdk"
cp -r examples/{c,cpp,csharp,CMakeLists.txt} "$sdk/examples"

cp LICENSE-* assets/vocabularies/LICENSE-CLIP "$sdk/licenses"
cp assets/vocabularies/README.md "$sdk/licenses/vocabularies.md"
cargo tree --locked --edges normal --prefix none --format '{p} {l}' | sed 's/ (\*)$//' | grep -v '^rushlight ' | sort -u >"$sdk/licenses/crates.txt"
while read -r name version _; do
    for file in "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"$name-${version#v}"/{LICEN[CS]E,COPYING,NOTICE,license}*; do
        [ ! -f "$file" ] || cp "$file" "$sdk/licenses/crates/$name-${version#v}-${file##*/}"
    done
done <"$sdk/licenses/crates.txt"
echo "wrote $sdk"
