# shellcheck shell=sh
# Source this to learn where cargo puts things.

target_dir() {
    cargo metadata --no-deps --format-version 1 | sed 's/.*"target_directory":"\([^"]*\)".*/\1/'
}

# The prefix that llama-cpp-sys-2 installed llama.cpp and ggml into, from cargo's JSON messages on
# standard input.
llama_prefix() {
    sed -n '/"reason":"build-script-executed".*#llama-cpp-sys-2@/s/.*"out_dir":"\([^"]*\)".*/\1/p' | grep .
}
