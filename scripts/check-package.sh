#!/bin/sh
# Uses the crates as a stranger would, outside the checkout: installs the command, then runs the
# README's first example against the packaged crates and against a git URL. It checks HEAD.
#
# Usage: scripts/check-package.sh [MODEL.gguf]      (by default, SmolLM2-135M-Instruct is fetched)
set -eu
model=${1:+$(realpath "$1")}
cd "$(dirname "$0")/.."
. scripts/tools.sh
. scripts/cargo-output.sh

# The builds share a target directory and a profile, so llama.cpp is compiled once. It is not the
# checkout's directory, whose llama.cpp is configured by .cargo/config.toml.
CARGO_TARGET_DIR=$(target_dir)/check-package
export CARGO_TARGET_DIR CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=false

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone --quiet . "$work/repo"
cd "$work"
version=$(sed -n 's/^version = "\(.*\)"/\1/p' repo/Cargo.toml)

awk '/^```rust/ { inside = 1; next } inside && /^```/ { exit } inside' repo/README.md >example.rs
if [ ! -s example.rs ]; then
    echo "README.md has no Rust example." >&2
    exit 1
fi

# Arguments: the project's name, and the end of its manifest.
run_example() {
    echo "== The README's example, from $1"
    mkdir -p "$1/src"
    cp example.rs "$1/src/main.rs"
    cp repo/Cargo.lock "$1"
    printf '[package]\nname = "from-%s"\nedition = "2024"\n\n[dependencies]\n%s\n' "$1" "$2" >"$1/Cargo.toml"
    (cd "$1" && cargo build --quiet)
    "$CARGO_TARGET_DIR/debug/from-$1" "$model" >output 2>log
    grep . output
    if grep . log; then
        echo "The example must print nothing but its text." >&2
        exit 1
    fi
}

echo "== cargo package"
# The example below builds the packages.
(cd repo && cargo package --quiet --workspace --exclude ggml-sampler-testkit --no-verify)
for crate in ggml-sampler ggml-sampler-sys; do
    tar -xzf "$CARGO_TARGET_DIR/package/$crate-$version.crate"
done

echo "== cargo install"
cargo install --quiet --debug --locked --root installed --git "file://$work/repo" ggml-sampler
installed/bin/ggml-sampler generate ${model:+-m "$model"} -p "Name a colour." -n 16 --temp 0 >output
grep . output
if [ -z "$model" ]; then
    cache=${HF_HUB_CACHE:-${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}/hub}
    model=$(find "$cache/models--HuggingFaceTB--SmolLM2-135M-Instruct" -name '*-Q8_0.gguf' | head -n 1)
fi

run_example packages "ggml-sampler = \"$version\"

[patch.crates-io]
ggml-sampler = { path = \"../ggml-sampler-$version\" }
ggml-sampler-sys = { path = \"../ggml-sampler-sys-$version\" }"

run_example git "ggml-sampler = { git = \"file://$work/repo\" }"

echo "== The packages, the git URL and the installed command all work."
