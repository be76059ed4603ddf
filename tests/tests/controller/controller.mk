# The controller's tier: the built program beside a real control plane, with no kubelet.

.PHONY: test-controller bench-controller

# Each test has a control plane of its own, and mostly waits for it.
test-controller: test-build
	programs=$$(tests/tests/kubernetes/programs.sh) && \
	PATH=$$programs cargo test $(CARGO_FLAGS) --test controller -- --test-threads 4 $(ONLY)

bench-controller: build-deps
	cargo build --locked --workspace --release --bin blockagent-controller --bin blockagent-bench
	programs=$$(tests/tests/kubernetes/programs.sh) && \
	PATH=$$programs $(TARGET_DIR)/release/blockagent-bench --only controller $(BENCH)
