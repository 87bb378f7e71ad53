PROMPT ?= Why is the sky blue?
ARGS ?=
export PROMPT

# Installs what the build needs, and sets up ccache.
WITH_TOOLS := . scripts/tools.sh &&

.PHONY: run test test-vulkan bench gpu-bundle

run:
	@$(WITH_TOOLS) cargo run --release -- generate -p "$$PROMPT" $(ARGS)

# The tests expect models on the CPU, and a build for macOS always has Metal.
test: export CARGO_TARGET_AARCH64_APPLE_DARWIN_RUNNER = env GGML_METAL_DEVICES=0
test: export CARGO_TARGET_X86_64_APPLE_DARWIN_RUNNER = env GGML_METAL_DEVICES=0
test:
	@$(WITH_TOOLS) cargo test --workspace

test-vulkan:
	@scripts/test-vulkan.sh

bench:
	@$(WITH_TOOLS) cargo bench --bench '*'

gpu-bundle:
	@scripts/gpu-bundle/pack.sh
