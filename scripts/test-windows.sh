#!/bin/sh
# Builds the crate and llama.cpp for x86_64-pc-windows-gnu, and runs the tests under Wine.
#
# Usage: scripts/test-windows.sh [arguments of cargo test]
set -eu
cd "$(dirname "$0")/.."
. scripts/tools.sh
. scripts/cargo-output.sh
. scripts/cross.sh
# llama.cpp needs std::thread, which only MinGW's POSIX variant has.
mingw=x86_64-w64-mingw32
need $mingw-g++-posix g++-mingw-w64-x86-64-posix
need wine wine

export CC_x86_64_pc_windows_gnu=$mingw-gcc-posix CXX_x86_64_pc_windows_gnu=$mingw-g++-posix
export CARGO_TARGET_X86_64_PC_WINDOWS_GNU_LINKER=$mingw-gcc-posix CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER=wine
builtins=$($mingw-gcc-posix -print-file-name=include)
export BINDGEN_EXTRA_CLANG_ARGS_x86_64_pc_windows_gnu="-I/usr/$mingw/include -I$builtins"
# A cross build of ggml uses no SIMD unless it is asked to.
export CFLAGS_x86_64_pc_windows_gnu="-march=x86-64-v3" CXXFLAGS_x86_64_pc_windows_gnu="-march=x86-64-v3"
# Older MinGW headers lack these definitions for threads. The ones for processes have the same layout and values.
if ! grep -q THREAD_POWER_THROTTLING_STATE /usr/$mingw/include/processthreadsapi.h; then
    for name in STATE CURRENT_VERSION EXECUTION_SPEED; do
        define=-DTHREAD_POWER_THROTTLING_$name=PROCESS_POWER_THROTTLING_$name
        CFLAGS_x86_64_pc_windows_gnu="$CFLAGS_x86_64_pc_windows_gnu $define"
    done
fi

# Every program for this target is linked with these two objects, which a build of the standard library leaves out.
objects=$rust/lib/rustlib/x86_64-pc-windows-gnu/lib
mkdir -p "$objects"
for name in rsbegin rsend; do
    [ -e "$objects/$name.o" ] || RUSTC_BOOTSTRAP=1 "$rust/bin/rustc" --target x86_64-pc-windows-gnu --emit obj \
        -o "$objects/$name.o" "$rust/lib/rustlib/src/rust/library/rtstartup/$name.rs"
done

WINEPREFIX=$(target_dir)/wine
export WINEPREFIX WINEDEBUG=-all
system=$WINEPREFIX/drive_c/windows/system32
[ -d "$system" ] || wine wineboot --init
# Rust gets its random numbers from this library, which Wine 8.0 lacks.
[ -e "$system/bcryptprimitives.dll" ] || $mingw-gcc-posix -shared -o "$system/bcryptprimitives.dll" -x c - <<'END'
#include <windows.h>
#include <ntsecapi.h>
__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *bytes, SIZE_T n) { return RtlGenRandom(bytes, n); }
END
# The models that the tests need are shared with this machine's own cache.
export HF_HOME="${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}"

cross x86_64-pc-windows-gnu test --no-fail-fast "$@"
