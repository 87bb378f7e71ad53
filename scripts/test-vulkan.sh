#!/bin/sh
# Runs the equivalence and no-reallocation tests on lavapipe, Mesa's Vulkan driver for the CPU.
set -eu
cd "$(dirname "$0")/.."
. scripts/tools.sh

prefix=${XDG_CACHE_HOME:-$HOME/.cache}/ggml-sampler/vulkan
driver=$prefix/share/vulkan/icd.d/lvp_icd.$(uname -m).json

if [ ! -e "$driver" ] || [ ! -x "$prefix/bin/glslc" ]; then
    # Later versions of glslang emit shaders that the validator beside them rejects.
    install_from_conda "$prefix" \
        shaderc=2026.2 glslang=16.3 libvulkan-headers libvulkan-loader spirv-headers mesa-lavapipe
fi

export CMAKE_PREFIX_PATH="$prefix" VULKAN_SDK="$prefix" VK_DRIVER_FILES="$driver"
export LD_LIBRARY_PATH="$prefix/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
# ggml passes over a Vulkan device that is a CPU unless it is named.
export GGML_VK_VISIBLE_DEVICES=0
# With this set, the tests fail if the device is missing.
export GGML_SAMPLER_TEST_DEVICE=Vulkan0

cargo test --features vulkan --test backends

# A filter that matches nothing would pass.
cargo test --features vulkan --test rpc -- --list reallocation:: | grep ': test$'
cargo test --features vulkan --test rpc -- reallocation:: everything::each_form

cargo test --features vulkan --test own_graph -- --list named_device | grep ': test$'
cargo test --features vulkan --test own_graph named_device
