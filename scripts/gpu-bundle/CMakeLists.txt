# Builds ggml's backends as libraries that the bundle's programs load at run time.
cmake_minimum_required(VERSION 3.18)
project(gpu_bundle C CXX)

set(BUILD_SHARED_LIBS ON CACHE BOOL "")
set(GGML_BACKEND_DL ON CACHE BOOL "")
set(GGML_CPU OFF CACHE BOOL "")
# As in llama.cpp's own build. ggml's default is off.
set(GGML_CUDA_GRAPHS ON CACHE BOOL "")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
add_subdirectory(ggml)
