# The Kubernetes tier: a real kubelet in the guest, with `make image` in pods from deploy/kubernetes.

.PHONY: test-kubernetes test-helm test-kubernetes-slow kubernetes-build

KUBERNETES_TESTS = programs=$$(tests/tests/kubernetes/programs.sh) && \
    cargo test $(CARGO_FLAGS) --test kubernetes --config \
    "target.'cfg(unix)'.runner=[$(foreach word,$(AS_ROOT),'$(word)',) 'env', '''PATH=$$programs''']" --

kubernetes-build: test-build image
	$(call install_packages,containernetworking-plugins)

# The tests share one cluster and mostly wait for it, so all of them start at once.
test-kubernetes: kubernetes-build
	$(KUBERNETES_TESTS) --test-threads 48 --skip helm_lifecycle:: \
	    $(or $(ONLY),$(addprefix --skip ,$(SLOW_KUBERNETES_TESTS)))

# CI has no time for these. Each needs the node to itself, and one reboots it.
SLOW_KUBERNETES_TESTS = encryption:: io_limits::

test-kubernetes-slow: kubernetes-build
	$(KUBERNETES_TESTS) $(SLOW_KUBERNETES_TESTS)

# CI has no time for this. It needs git's history, and a cluster of its own.
test-helm: kubernetes-build $(TARGET_DIR)/released-manifests
	$(KUBERNETES_TESTS) helm_lifecycle::

$(TARGET_DIR)/released-manifests: tests/tests/guest/released.sh
	rm -rf "$@" "$@.tmp"
	mkdir -p "$@.tmp"
	git archive --output "$@.tmp/all.tar" $$(sed -n 's/^commit=//p' $<):deploy/kubernetes \
	    || { echo "Work in a clone, and if it is shallow run: git fetch --unshallow"; exit 1; }
	tar -xf "$@.tmp/all.tar" -C "$@.tmp"
	mv "$@.tmp" "$@"
