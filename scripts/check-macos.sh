#!/bin/sh
# Type-checks and lints all Rust code for aarch64-apple-darwin, and compiles the C++ shim for it. Nothing is linked.
#
# Zig supplies a compiler and macOS's C headers. Apple's frameworks cannot be had here, so llama.cpp is not built for
# the target, and its headers come from the build for this machine.
set -eu
cd "$(dirname "$0")/.."
. scripts/tools.sh
. scripts/cargo-output.sh
. scripts/cross.sh

zig=${XDG_CACHE_HOME:-$HOME/.cache}/ggml-sampler/zig
[ -x "$zig/bin/zig" ] || install_from_conda "$zig" zig=0.15.2

export CRATE_CC_NO_DEFAULTS=1 AR_aarch64_apple_darwin="$zig/bin/zig ar"
export CC_aarch64_apple_darwin="$zig/bin/zig cc -target aarch64-macos"
export CXX_aarch64_apple_darwin="$zig/bin/zig c++ -target aarch64-macos"
export BINDGEN_EXTRA_CLANG_ARGS_aarch64_apple_darwin="-I$zig/lib/zig/include -I$zig/lib/zig/libc/include/any-macos-any"

# These two settings stand in for the build script of llama-cpp-sys-2.
llama=$(cargo check --lib --profile test --message-format json-render-diagnostics | llama_prefix)
cross aarch64-apple-darwin clippy --workspace --all-targets \
    --config "target.aarch64-apple-darwin.llama.root='$llama'" \
    --config "target.aarch64-apple-darwin.llama.rustc-env.OUT_DIR='$llama'" -- -D warnings
