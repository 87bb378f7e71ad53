#!/bin/sh
# Checks with cargo-semver-checks that programs written against the last release still compile.
#
# Usage: scripts/check-api.sh [REVISION]
set -eu
cd "$(dirname "$0")/.."
. scripts/tools.sh
. scripts/cargo-output.sh

release=${1:-8409da454a886a7d8360b9b952084ed80b46490e}
has cargo-semver-checks || cargo install --locked --debug cargo-semver-checks

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/release"
git archive "$release" | tar -x -m -C "$work/release"

# The tool would build llama.cpp afresh for each side, so it is given rustdoc's JSON from our own target directory.
CARGO_TARGET_DIR=$(target_dir)
export CARGO_TARGET_DIR

# Arguments: a checkout, and the file to write.
describe() {
    (cd "$1" && cargo rustdoc --lib --config 'env.RUSTC_BOOTSTRAP="ggml_sampler"' -- \
        -Zunstable-options --output-format json --document-private-items --document-hidden-items --cap-lints allow)
    mv "$CARGO_TARGET_DIR/doc/ggml_sampler.json" "$2"
}

describe "$work/release" "$work/release.json"
describe . "$work/current.json"
cargo semver-checks --baseline-rustdoc "$work/release.json" --current-rustdoc "$work/current.json" --release-type minor
