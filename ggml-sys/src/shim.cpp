// Rust cannot catch a C++ exception, and ggml and llama.cpp let some escape their C interfaces:
// Vulkan errors, a failed allocation of the CPU's work buffer, a failed reserve in llama_decode.

#include <cstddef>
#include <cstdio>
#include <exception>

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
