#!/bin/sh
# Runs the tests of the screen's NEON kernels under QEMU, on a CPU with dot-product instructions and on one without.
# It needs qemu-aarch64, aarch64-linux-gnu-gcc, and a rustc with that target's standard library: set RUSTC if the
# usual one has none.
set -eu
cd "$(dirname "$0")/.."

mkdir -p target/aarch64
echo '#[path = "../../src/lower/cpu/screen/dot.rs"] mod dot;' >target/aarch64/main.rs
"${RUSTC:-rustc}" --edition 2024 --test -O -D warnings -A dead_code --target aarch64-unknown-linux-gnu \
    -C linker=aarch64-linux-gnu-gcc -o target/aarch64/dot target/aarch64/main.rs
for cpu in cortex-a53 max; do
    qemu-aarch64 -cpu "$cpu" -L /usr/aarch64-linux-gnu target/aarch64/dot --nocapture
done
