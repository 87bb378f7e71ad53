#!/bin/sh
# Runs the tests of the kernels and of the calls into C under valgrind, which takes some minutes.
# It hides AVX-512 from the program, so the AVX2 kernels run.
set -eu
cd "$(dirname "$0")/.."
. scripts/tools.sh

runner="target.'cfg(all())'.runner = 'valgrind --quiet --error-exitcode=1 --fair-sched=yes'"
check() {
    target=$1
    shift
    cargo test --workspace --config "$runner" --test "$target" -- --test-threads 1 "$@"
}

check backends cases:: readback:: forms::one_layout --skip top_k_is_exact
check sampling custom:: errors::
check own_graph faults:: gguf:: layers:: raw:: codebooks::on_the queue::an_end_token --skip longest_chain
check llama contexts::a_new_layout contexts::a_session contexts::a_bad_batch contexts::a_second_turn \
    contexts::suppressed models::a_truncated models::a_bad_header tokenizers::flags
