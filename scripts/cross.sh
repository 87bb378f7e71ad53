# shellcheck shell=sh
# Source this, after tools.sh, to build for another system. It is written for Debian on x86-64.
#
# The target's standard library is built from its source, so rustup is not needed. That source and a compiler of the
# same version come from conda-forge.

rust=${XDG_CACHE_HOME:-$HOME/.cache}/ggml-sampler/cross
[ -d "$rust/lib/rustlib/src" ] ||
    install_from_conda "$rust" --no-deps rust=1.95.0 rust-src=1.95.0 rust-std-x86_64-unknown-linux-gnu=1.95.0

# Arguments: the target, a cargo command, and that command's arguments.
cross() {
    target=$1 command=$2
    shift 2
    PATH=$rust/bin:$PATH RUSTC_BOOTSTRAP=1 cargo "$command" -Zbuild-std --target "$target" "$@"
}

# Arguments: a program, and the Debian package that has it.
need() {
    has "$1" || install_tool "$1" "$2" "$2" "$2"
}
