#!/bin/sh
# Compiles and links the `cuda` feature on a Linux machine that needs no GPU, and starts the result.
# It installs CUDA's compiler and libraries from conda-forge. ggml's kernels take too long to compile for CI.
set -eu
cd "$(dirname "$0")/.."
. scripts/tools.sh
. scripts/cargo-output.sh

prefix=${XDG_CACHE_HOME:-$HOME/.cache}/ggml-sampler/cuda
[ -x "$prefix/bin/nvcc" ] || install_from_conda "$prefix" cuda-version=12.8 \
    cuda-nvcc-impl cuda-cccl cuda-cudart-dev cuda-cudart-static cuda-driver-dev libcublas-dev libcublas-static

toolkit=$prefix/targets/$(uname -m)-linux
# The first two are for CMake, and the third is where llama-cpp-sys-2 looks for the libraries.
export CUDACXX="$prefix/bin/nvcc" CUDAToolkit_ROOT="$toolkit" CUDA_LIBRARY_PATH="$prefix"
# One architecture, and only as far as PTX, takes a fraction of the time of ggml's default list.
export CMAKE_CUDA_ARCHITECTURES="${CMAKE_CUDA_ARCHITECTURES:-80-virtual}"
cargo build --features cuda --bin ggml-sampler --example cpu_vs_gpu

command=$(target_dir)/debug/ggml-sampler
nm "$command" | grep -q ggml_backend_cuda_reg

# Without a driver, the toolkit's stub stands in for libcuda. ggml then finds no GPU, and lists the CPU.
stub=$(mktemp -d)
trap 'rm -r "$stub"' EXIT
ldconfig -p | grep -q 'libcuda\.so\.1' || ln -s "$toolkit/lib/stubs/libcuda.so" "$stub/libcuda.so.1"
LD_LIBRARY_PATH=$stub${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} "$command" devices
