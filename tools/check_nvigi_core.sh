#!/usr/bin/env bash
# Runs the plugin under NVIDIA's own core, on Linux: tools/check_nvigi_core.sh CHECKOUT LIBRARY
# CHECKOUT is NVIGI Core 1.5's source, the last that runs on Linux, and gives the host its headers.
# LIBRARY is libnvigi.core.framework.so, from a Debug or Release build of it.
set -euo pipefail
if [ $# -ne 2 ]; then
    echo "usage: $0 CHECKOUT LIBRARY" >&2
    exit 2
fi
checkout=$(realpath -e "$1")
core=$(realpath -e "$2")
cd "$(dirname "$0")/.."
release=${CARGO_TARGET_DIR:-target}/release
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

cargo build --release --locked
mkdir "$work/plugins"
for api in cpu cuda vulkan d3d12; do
    cp "$release/librushlight.so" "$work/plugins/nvigi.plugin.sd.ggml.$api.so"
done
guid=$("$release/rushlight" card -o "$work/models")
c++ -std=c++20 -Wall -Werror -Iinclude -isystem "$checkout/source/core/nvigi.api" \
    -isystem "$checkout/source/utils/nvigi.ai" tests/nvigi/nvidia_host.cpp "$core" -o "$work/host"
"$work/host" "$work/plugins" "$work/models" "$guid" "$work/plugin.ppm"

# The C example has the same request, with the library as its own core.
cc -Iinclude examples/c/txt2img.c "$(realpath "$release/librushlight.so")" -o "$work/txt2img"
"$work/txt2img" "$work/models" "$guid" "red brick wall" "$work/alone.ppm"
cmp "$work/plugin.ppm" "$work/alone.ppm"
echo "the plugin gives the same picture under NVIDIA's core as alone"
