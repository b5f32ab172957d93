# Source this from the repository's root to cross-compile for $windows_target on Debian.
# It installs MinGW-w64, and a Rust whose standard library for that target is built from its source.
windows_target=x86_64-pc-windows-gnu
windows_toolchain=$PWD/target/windows-toolchain

# conda-forge has this target's library only as source, and Debian's is for too old a compiler.
build_standard_library() (
    local rustlib=$windows_toolchain/lib/rustlib crate
    crate=$(mktemp -d)
    trap 'rm -r "$crate"' EXIT
    cd "$crate"
    export RUSTC_BOOTSTRAP=1
    cargo init --quiet --lib --vcs none --name empty
    cargo build --quiet --release -Z build-std=std,panic_unwind,test --target $windows_target --target-dir out
    rm out/$windows_target/release/deps/libempty-*
    mkdir -p "$rustlib/$windows_target.partial/lib"
    cp out/$windows_target/release/deps/*.{rlib,rmeta} "$rustlib/$windows_target.partial/lib"
    mv "$rustlib/$windows_target.partial" "$rustlib/$windows_target"
)

. .ci/packages
packages gcc-mingw-w64-x86-64-posix g++-mingw-w64-x86-64-posix
[ -d "$windows_toolchain" ] || micromamba create --yes --quiet --prefix "$windows_toolchain" \
    --override-channels --channel conda-forge rust=1.95.0 rust-src=1.95.0
export PATH=$windows_toolchain/bin:$PATH
export CARGO_TARGET_DIR=$PWD/target/windows
export CARGO_TARGET_X86_64_PC_WINDOWS_GNU_LINKER=x86_64-w64-mingw32-gcc-posix
export CC_x86_64_pc_windows_gnu=x86_64-w64-mingw32-gcc-posix
export CXX_x86_64_pc_windows_gnu=x86_64-w64-mingw32-g++-posix
[ -d "$windows_toolchain/lib/rustlib/$windows_target" ] || build_standard_library
