#!/usr/bin/env bash
# Compiles the kernels to the PTX that the crate embeds, and prints each kernel's registers and shared memory.
# With --check it changes nothing, and fails if the committed PTX is out of date.
#
# PTX needs a driver as new as its compiler, so the compiler is pinned. It is installed with micromamba if need be.
set -euo pipefail
cd "$(dirname "$0")"
toolkit=$(realpath -m ../../target/cuda-12.4)
[ -x "$toolkit/bin/nvcc" ] || micromamba create --yes --quiet --prefix "$toolkit" --override-channels --channel conda-forge \
    cuda-nvcc-tools=12.4.131 cuda-nvvm-tools=12.4.131 cuda-nvvm-impl=12.4.131 cuda-crt=12.4.131 cuda-cudart-dev=12.4.127

out=ptx
[ "${1:-}" != --check ] || out=$(mktemp -d)
for source in *.cu; do
    PATH=$toolkit/nvvm/bin:$PATH "$toolkit/bin/nvcc" -ptx -arch=compute_80 -std=c++17 -O3 -allow-unsupported-compiler \
        -I "$toolkit/targets/x86_64-linux/include" -o "$out/${source%.cu}.ptx" "$source"
    [ $out != ptx ] || "$toolkit/bin/ptxas" -arch=sm_86 -v -o /dev/null "$out/${source%.cu}.ptx" 2>&1 |
        grep -oP "entry function '\K\w+|\d+ (registers|bytes smem|bytes spill stores)" | paste -sd ' ' | sed -E 's/ ([a-z]+_\w+)/\n\1/g'
done
[ $out = ptx ] || diff -qr ptx "$out" || { echo "error: the PTX is out of date: run kernels/cuda/build.sh" >&2; exit 1; }
