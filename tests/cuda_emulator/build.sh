#!/usr/bin/env bash
# Builds the emulator in FOLDER, unless it is up to date. With FOLDER in LD_LIBRARY_PATH it stands in for NVIDIA's
# driver, and with FOLDER/cublas there too, for cuBLASLt.
set -euo pipefail
folder=$(realpath -m "$1")
cd "$(dirname "$0")"
mkdir -p "$folder/cublas"
ln -sf ../libcuda.so "$folder/cublas/libcublasLt.so.12"
exec 9>"$folder/lock"
flock 9
if [ ! -e "$folder/libcuda.so" ] || [ -n "$(find . ../../kernels/cuda -type f -newer "$folder/libcuda.so")" ]; then
    c++ -std=c++17 -O2 -fno-strict-aliasing -fcf-protection=none -fPIC -fno-semantic-interposition \
        -fvisibility-inlines-hidden -shared -Wl,-Bsymbolic driver.cpp -o "$folder/new.so"
    mv "$folder/new.so" "$folder/libcuda.so"
fi
