# The Kubernetes tier: a real kubelet in the guest, with the shim in pods from deploy/kubernetes.

.PHONY: test-kubernetes

# The tests share one cluster and mostly wait for it, so all of them start at once.
test-kubernetes: test-build
	programs=$$(tests/tests/kubernetes/programs.sh) && \
	cargo test $(CARGO_FLAGS) --test kubernetes --config \
	    "target.'cfg(unix)'.runner=[$(foreach word,$(AS_ROOT),'$(word)',) 'env', '''PATH=$$programs''']" \
	    -- --test-threads 32 $(ONLY)
