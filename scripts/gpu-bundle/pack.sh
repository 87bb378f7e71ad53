#!/bin/sh
# Packs target/gpu-bundle.tar.gz: what a Linux machine with a GPU, but no Rust and no network, needs
# to run the equivalence example and the benchmarks. See run.sh.
set -eu
cd "$(dirname "$0")/../.."
. scripts/tools.sh
. scripts/cargo-output.sh

limit=$((64 * 1024 * 1024))
target=$(target_dir)
bundle=$target/gpu-bundle
rm -rf "$bundle"
mkdir -p "$bundle/bin" "$bundle/lib"

messages=$target/gpu-bundle.json
cargo build --release --features dynamic-backends --example cpu_vs_gpu --bench '*' \
    --message-format json-render-diagnostics >"$messages"

sed -n -E '/"kind":\["(example|bench)"\]/s/.*"name":"([^"]*)".*"executable":"([^"]*)".*/\1 \2/p' "$messages" |
    while read -r name file; do
        strip -o "$bundle/bin/$name" "$file"
    done

# ggml looks for backends beside the executable.
prefix=$(llama_prefix <"$messages")
cp "$prefix"/backends/*.so "$bundle/bin"
cp -P "$prefix"/lib*/lib*.so* "$bundle/lib"
if LD_LIBRARY_PATH=$bundle/lib ldd "$bundle"/bin/* | grep 'not found'; then
    echo "The bundle lacks those libraries." >&2
    exit 1
fi

crate=$(sed -n '/#llama-cpp-sys-2@/s/.*"manifest_path":"\([^"]*\)\/Cargo.toml".*/\1/p' "$messages" | head -n 1)
cp -R "$crate/llama.cpp/ggml" "$bundle/ggml"
cp "$crate/llama.cpp/LICENSE" "$bundle/ggml"
cp scripts/gpu-bundle/run.sh scripts/gpu-bundle/CMakeLists.txt LICENSE "$bundle"

tar -czf "$bundle.tar.gz" -C "$target" gpu-bundle
size=$(wc -c <"$bundle.tar.gz")
echo "$bundle.tar.gz: $size bytes. On the GPU machine: tar -xzf gpu-bundle.tar.gz && gpu-bundle/run.sh cuda"
if [ "$size" -ge "$limit" ]; then
    echo "The bundle must be under $limit bytes." >&2
    exit 1
fi
