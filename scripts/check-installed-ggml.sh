#!/bin/sh
# Checks that the library, with default features off, builds no llama.cpp and none of the command's
# dependencies, and links and runs against a ggml that is already installed.
#
# That is the ggml under GGML_PREFIX, or else the one that a default build installs in the target directory.
set -eu
cd "$(dirname "$0")/.."
. scripts/tools.sh
. scripts/cargo-output.sh

root=$PWD
prefix=${GGML_PREFIX:-$(cargo build --lib --message-format json-render-diagnostics | llama_prefix)}
CARGO_TARGET_DIR=$(target_dir)
export CARGO_TARGET_DIR GGML_PREFIX="$prefix"

host=$(mktemp -d)
trap 'rm -rf "$host"' EXIT
cd "$host"
mkdir src
cp "$root/Cargo.lock" .
cat >Cargo.toml <<EOF
[package]
name = "installed-ggml-host"
edition = "2024"

[dependencies]
ggml-sampler = { path = "$root", default-features = false }

# As in the workspace, so that what it has built is reused.
[profile.dev]
opt-level = 1
debug = false
EOF
cat >src/main.rs <<'EOF'
use ggml_sampler::{Batch, Chain, Context, ContextParams, Device, Logits, decode_sample};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let chain = Chain::new().greedy();
    let mut ctx = Context::with_forward(Logits::new(&Device::cpu(), 3), &chain, ContextParams::default())?;
    ctx.load_logits(&[0.0, 2.0, 1.0])?;
    let mut batch = Batch::new();
    batch.prompt(0, &[0]);
    let outputs = decode_sample(&mut ctx, &batch, &chain)?;
    assert!(matches!(&outputs[0], Ok(sample) if sample.token == 1));
    Ok(())
}
EOF

dependencies=$(cargo tree --edges normal,build --prefix none)
if echo "$dependencies" | grep -E '^(llama-cpp|llguidance|clap|indicatif|minijinja|safetensors|ureq)'; then
    echo "With default features off, the library must not depend on those crates." >&2
    exit 1
fi
LD_LIBRARY_PATH="$prefix/lib:$prefix/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" cargo run
echo "The library runs on the ggml in $prefix."
