#!/usr/bin/env bash
# Compiles the kernels to the PTX that the crate embeds: one compressed file for each compute capability.
# With --check it changes nothing, and fails if the committed PTX is out of date.
#
# PTX needs a driver as new as its compiler, so the compiler is pinned. It is installed with micromamba if need be.
set -euo pipefail
cd "$(dirname "$0")"
toolkit=$(realpath -m ../../target/cuda-12.4)
[ -x "$toolkit/bin/nvcc" ] || micromamba create --yes --quiet --prefix "$toolkit" --override-channels --channel conda-forge \
    cuda-nvcc-tools=12.4.131 cuda-nvvm-tools=12.4.131 cuda-nvvm-impl=12.4.131 cuda-crt=12.4.131 cuda-cudart-dev=12.4.127

text=$(mktemp)
trap 'rm "$text"' EXIT
for arch in 75 80 89 90a; do
    # Comments, blank lines and padding would be a third of each file.
    PATH=$toolkit/nvvm/bin:$PATH "$toolkit/bin/nvcc" -ptx -arch=compute_$arch -std=c++17 -O3 -allow-unsupported-compiler \
        -I "$toolkit/targets/x86_64-linux/include" -o /dev/stdout kernels.cu |
        sed -E 's|//.*||; s/^\s+//; s/\s+$//; s/\s+/ /g; s/, /,/g; /^$/d' >"$text"
    file=ptx/sm_$arch.ptx.lzma
    if [ "${1:-}" != --check ]; then
        xz --format=lzma --lzma1=preset=9e,dict=4MiB <"$text" >$file
    elif ! xz --decompress <$file | cmp --quiet - "$text"; then
        echo "error: the PTX is out of date: run kernels/cuda/build.sh" >&2
        exit 1
    fi
done
