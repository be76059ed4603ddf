# The guest tier: the packages, and the Debian one at work in QEMU.

TEST_PACKAGES += cpio git kmod mmdebstrap qemu-system-x86 $(PACKAGING_PACKAGES)
TEST_TIERS += test-guest

# The tests take turns with one guest, so a second thread would only wait.
GUEST_TESTS = cargo test $(CARGO_FLAGS) --test guest \
    --config 'target."cfg(unix)".runner="$(strip $(AS_ROOT))"' -- --test-threads 1

# CI has no time for these. Only pools::every_type, two live copies and the backups of one type run with the other guest tests.
MORE_POOL_TESTS = pools::intake:: pools::latency:: pools::logical_volumes:: pools::loss:: pools::zeroing:: \
    $(addprefix every_synced_write::,striped_raw striped_encrypted image_encrypted) \
    pools::backup::logical_volumes $(addprefix and_rolls_back::,folder images_on_disks lvm_in_a_volume_group)

# Nor for these, which repeat their work, do it at scale, wait out a timeout or boot a guest of their own.
SLOW_GUEST_TESTS = continuity::writers_outlast_a_restart ebs::a_volume_that_has_not_grown \
    growth::ext4_without_64bit hot_plug::thirty_two_disks power_loss::a_cut_amid service::the_watchdog \
    persistent_mounts:: uninstall::on_a_running_node

# Nor for these. Only the refusals and the first test of limits run with the other guest tests.
MORE_LAYER_TESTS = encryption::interventions:: encryption::life_cycle:: encryption::other_drivers:: \
    encryption::secrets:: io_limits::lasting::

test-guest: test-build
	$(GUEST_TESTS) --skip upgrade:: --skip pool_walks:: --skip encryption::walks:: --skip platforms:: \
	    $(or $(ONLY),$(addprefix --skip ,$(MORE_POOL_TESTS) $(MORE_LAYER_TESTS) $(SLOW_GUEST_TESTS)))

.PHONY: test-slow test-pools test-pool-walks test-encryption test-encryption-walks test-io-limits
test-slow: test-build
	$(HOST_TESTS) $(SLOW_HOST_TESTS)
	$(GUEST_TESTS) $(SLOW_GUEST_TESTS)

test-pools: test-build
	$(GUEST_TESTS) $(or $(ONLY),pools::)

# Each step of each LVM operation, cut short in each way.
test-pool-walks: test-build
	$(GUEST_TESTS) $(or $(ONLY),pool_walks::)

test-encryption: test-build
	$(GUEST_TESTS) --skip encryption::walks:: --skip upgrade:: $(or $(ONLY),encryption::)

# Each step that encryption and I/O limits add, cut short in each way.
test-encryption-walks: test-build
	$(GUEST_TESTS) $(or $(ONLY),encryption::walks::)

test-io-limits: test-build
	$(GUEST_TESTS) $(or $(ONLY),io_limits::)

# These need git's history, and most boot a guest of their own.
.PHONY: test-upgrade
test-upgrade: test-build $(TARGET_DIR)/released
	$(GUEST_TESTS) $(or $(ONLY),upgrade::)

# Each boots a guest of its own, from an image of its own.
.PHONY: test-platforms
test-platforms: test-build
	$(call install_packages,gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-system-arm)
	tests/tests/guest/platforms/arm64.sh "$(TARGET_DIR)"
	$(GUEST_TESTS) --show-output $(or $(ONLY),platforms::)

# What the upgrade tests start from. It reuses the dependencies that test-build has compiled.
$(TARGET_DIR)/released: tests/tests/guest/released.sh | test-build
	$< "$(TARGET_DIR)"

# The agent is not in the path of a volume's I/O, so this needs no release build.
.PHONY: bench-pools
bench-pools: test-build
	$(AS_ROOT) $(TARGET_DIR)/debug/blockagent-bench --only pools $(BENCH)
