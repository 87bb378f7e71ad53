#!/bin/sh
# Builds one of ggml's GPU backends, once, then compares it with the CPU and times decode steps in
# every form.
#
# Usage: run.sh cuda|vulkan [PROGRAM [ARGUMENT...]]
#
# It needs cmake, a C++ compiler, and nvcc or else the Vulkan headers, SPIR-V headers and glslc.
# With a PROGRAM from bin/, it runs only that. The other benchmarks there need SmolLM2, which is too
# large for the bundle: copy a Hugging Face cache that holds it, and set HF_HOME.
set -eu
cd "$(dirname "$0")"

case ${1:-} in
    cuda) options="-DGGML_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=native" device=CUDA0 ;;
    vulkan) options="-DGGML_VULKAN=ON" device=Vulkan0 ;;
    *) echo "Usage: $0 cuda|vulkan [PROGRAM [ARGUMENT...]]" >&2 && exit 2 ;;
esac
backend=ggml-$1
shift

if [ ! -e "bin/lib$backend.so" ]; then
    # shellcheck disable=SC2086
    cmake -S . -B "build/$backend" -DCMAKE_BUILD_TYPE=Release $options
    cmake --build "build/$backend" --target "$backend" --parallel "$(nproc)"
    cp "build/$backend/bin/lib$backend.so" bin
fi

export LD_LIBRARY_PATH="$PWD/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
if [ $# -gt 0 ]; then
    program=$1
    shift
    exec "bin/$program" "$@"
fi
bin/cpu_vs_gpu
bin/cpu_vs_gpu --hard --vocab 50257,262144 --rows 4 --steps 8
bin/decode --device "$device"
bin/decode --device "$device" --greedy
