#!/usr/bin/env bash
# Unpacks a release archive outside the checkout, builds its examples with CMake, and runs them.
#   tools/check_archive.sh ARCHIVE [CMAKE FLAGS]
# RUNNER may name a program, such as wine, to run the archive's programs under.
set -euo pipefail
archive=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
outside=$(mktemp -d)
trap 'cd / && rm -r "$outside"' EXIT
cd "$outside"
cmake -E tar xf "$archive"
mv rushlight-* sdk
suffix=
[ ! -e sdk/bin/rushlight.exe ] || suffix=.exe

cmake -S sdk/examples -B build -Drushlight_DIR="$PWD/sdk/cmake" -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_RUNTIME_OUTPUT_DIRECTORY_RELEASE="$PWD/programs" "${@:2}" >/dev/null
cmake --build build --config Release >/dev/null
guid=$(${RUNNER:-} sdk/bin/rushlight$suffix card -o models)
${RUNNER:-} programs/txt2img$suffix models "$guid" lava c.ppm
${RUNNER:-} programs/frame_loop$suffix models "$guid" lava cpp.ppm
test -s c.ppm
cmp c.ppm cpp.ppm

# The C example again, by pkg-config's flags. Microsoft's compiler does not take them.
compiler=$(sed -n 's/^set(CMAKE_C_COMPILER "\(.*\)")$/\1/p' build/CMakeFiles/*/CMakeCCompiler.cmake)
if [ "${compiler##*/}" != cl.exe ]; then
    read -ra flags < <(PKG_CONFIG_PATH=$PWD/sdk/lib/pkgconfig pkg-config --cflags --libs rushlight)
    "$compiler" sdk/examples/c/txt2img.c "${flags[@]}" -o programs/plain$suffix
    LD_LIBRARY_PATH=$PWD/sdk/lib ${RUNNER:-} programs/plain$suffix models "$guid" lava plain.ppm
    cmp c.ppm plain.ppm
fi
echo "$(basename "$archive") works"
