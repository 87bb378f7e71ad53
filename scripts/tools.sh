# shellcheck shell=sh
# Source this before building. It installs cmake and libclang if they are missing, and has CMake
# use ccache if that is present, since llama.cpp is compiled once per profile and feature set.

has() { command -v "$1" >/dev/null 2>&1; }

has_libclang() {
    # Apple's command-line tools include it.
    if [ -n "${LIBCLANG_PATH:-}" ] || [ "$(uname)" = Darwin ]; then return 0; fi
    for file in /usr/lib*/libclang.so* /usr/lib*/*/libclang.so* /usr/lib*/*/libclang-[0-9]*.so* \
        /usr/lib*/llvm*/lib*/libclang.so* /usr/local/lib*/libclang.so*; do
        if [ -e "$file" ]; then return 0; fi
    done
    return 1
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Arguments: the tool, then its package for apt, for dnf, and for pacman and Homebrew.
install_tool() {
    echo "$1 is missing, and is needed: installing it." >&2
    if has apt-get; then
        as_root apt-get update -qq && as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y "$2"
    elif has dnf; then
        as_root dnf install -y "$3"
    elif has pacman; then
        as_root pacman -S --needed --noconfirm "$4"
    elif has brew; then
        brew install "$4"
    else
        false
    fi >&2 || {
        echo "Could not install $1. Install it with your package manager, and try again." >&2
        exit 1
    }
}

# Arguments: a prefix, then the packages of conda-forge to install there.
install_from_conda() {
    if ! has micromamba; then
        echo "Installing into $1 needs micromamba, which is missing. Get it from your package manager," >&2
        echo "or as https://mamba.readthedocs.io describes, and try again." >&2
        exit 1
    fi
    echo "Installing into $1." >&2
    micromamba create -y -q -c conda-forge -p "$@"
}

has cmake || install_tool cmake cmake cmake cmake
has_libclang || install_tool libclang libclang-dev clang-devel clang

if has ccache; then
    export CMAKE_C_COMPILER_LAUNCHER="${CMAKE_C_COMPILER_LAUNCHER-ccache}"
    export CMAKE_CXX_COMPILER_LAUNCHER="${CMAKE_CXX_COMPILER_LAUNCHER-ccache}"
fi
