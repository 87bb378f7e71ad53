#!/bin/sh
# Builds the crate and llama.cpp for AArch64 Linux, and runs the tests of the CPU kernels under QEMU.
set -eu
cd "$(dirname "$0")/.."
. scripts/tools.sh
. scripts/cross.sh
need aarch64-linux-gnu-g++ g++-aarch64-linux-gnu
need qemu-aarch64 qemu-user

export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu"
export BINDGEN_EXTRA_CLANG_ARGS_aarch64_unknown_linux_gnu="-I/usr/aarch64-linux-gnu/include"

# The Cortex-A76 has dot-product instructions, which the screen's scan uses, and the Cortex-A53 does not.
QEMU_CPU=cortex-a76 cross aarch64-unknown-linux-gnu test --lib -- lower:: reproducible::
QEMU_CPU=cortex-a53 cross aarch64-unknown-linux-gnu test --lib -- lower::cpu::screen::
