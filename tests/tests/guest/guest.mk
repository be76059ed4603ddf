# The guest tier: the packages, and the Debian one at work in QEMU.

TEST_PACKAGES += git mmdebstrap qemu-system-x86 $(PACKAGING_PACKAGES)
TEST_TIERS += test-guest

# The tests take turns with one guest, so a second thread would only wait.
GUEST_TESTS = cargo test $(CARGO_FLAGS) --test guest \
    --config 'target."cfg(unix)".runner="$(strip $(AS_ROOT))"' -- --test-threads 1

test-guest: test-build
	$(GUEST_TESTS) --skip upgrade:: $(ONLY)

# These need git's history, and most boot a guest of their own.
.PHONY: test-upgrade
test-upgrade: test-build $(TARGET_DIR)/released
	$(GUEST_TESTS) $(or $(ONLY),upgrade::)

# What the upgrade tests start from. It reuses the dependencies that test-build has compiled.
$(TARGET_DIR)/released: tests/tests/guest/released.sh | test-build
	$< "$(TARGET_DIR)"
