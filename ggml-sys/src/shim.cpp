// Rust cannot catch a C++ exception, and ggml and llama.cpp let some escape their C interfaces:
// Vulkan errors, a failed allocation of the CPU's work buffer, a failed reserve in llama_decode.

#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <stdexcept>

#include <ggml.h>

// Calls `body(data)`. Returns 0, or 1 with the exception's text in `message`.
// Only std::exception is caught, so that a Rust panic passes through.
extern "C" int ggml_sys_try(void (*body)(void *), void * data, char * message, size_t capacity) {
    try {
        body(data);
        return 0;
    } catch (const std::exception & error) {
        std::snprintf(message, capacity, "%s", error.what());
        return 1;
    }
}

static thread_local bool throws_on_abort = false;
static ggml_abort_callback_t previous_callback = nullptr;

// ggml aborts as soon as this returns.
static void on_abort(const char * message) {
    if (throws_on_abort) {
        throw std::runtime_error(message);
    }
    if (previous_callback) {
        previous_callback(message);
    } else {
        std::fprintf(stderr, "%s\n", message);
    }
}

// Sets whether a failed GGML_ASSERT on this thread throws, and returns what was set before.
extern "C" bool ggml_sys_throw_on_abort(bool throws) {
    [[maybe_unused]] static const bool installed = (previous_callback = ggml_set_abort_callback(on_abort), true);
    const bool before = throws_on_abort;
    throws_on_abort = throws;
    return before;
}

#if defined(__APPLE__) && defined(GGML_SYS_LLAMA)
// With residency sets, Metal's backend aborts at exit if a buffer is still alive, as one is when a model sits in a static
// or the program calls exit(). So they are off, unless the user has set how long they last. This runs before main().
[[maybe_unused]] static const int no_residency =
    std::getenv("GGML_METAL_RESIDENCY_KEEP_ALIVE_S") ? 0 : setenv("GGML_METAL_NO_RESIDENCY", "1", 0);
#endif

#ifdef GGML_SYS_LLAMA
#include <llama.h>

// These are in llama.cpp's src/llama-ext.h, which is not installed, and have C++ linkage.
LLAMA_API void llama_set_embeddings_nextn(llama_context * context, bool on, bool outputs_only);
LLAMA_API float * llama_get_embeddings_nextn(llama_context * context);
LLAMA_API ggml_cgraph * llama_graph_reserve(llama_context * context, uint32_t n_tokens, uint32_t n_seqs, uint32_t n_outputs);

extern "C" ggml_cgraph * ggml_sys_graph_reserve(llama_context * context, uint32_t n_tokens, uint32_t n_seqs, uint32_t n_outputs) {
    return llama_graph_reserve(context, n_tokens, n_seqs, n_outputs);
}

extern "C" void ggml_sys_set_embeddings_nextn(llama_context * context, bool on, bool outputs_only) {
    llama_set_embeddings_nextn(context, on, outputs_only);
}

extern "C" const float * ggml_sys_get_embeddings_nextn(llama_context * context) {
    return llama_get_embeddings_nextn(context);
}
#endif
