# make demo    shows growth, a live snapshot, a backup and a refusal to format
# make test    runs the linters and the unit, host and guest tests; docs/contributing.md has the other targets
# make bench   measures a release build; BENCH holds its flags, such as --help
#
# Everything is built as the user. sudo installs missing packages and runs what needs root.
#
# An included file adds to TEST_PACKAGES (Debian packages), LINTS and TEST_TIERS (targets).

BUILD_PACKAGES = clang gcc libc6-dev pkg-config libclang-dev libblkid-dev libudev-dev
RUN_PACKAGES = e2fsprogs xfsprogs mount util-linux
TEST_PACKAGES = btrfs-progs cryptsetup-bin fdisk fio qemu-utils shellcheck strace time util-linux-extra xxhash
LINTS = lint-format lint-rust lint-shell
TEST_TIERS = test-unit test-host test-demo test-bench

TARGET_DIR = $(or $(CARGO_TARGET_DIR),target)
KEPT = BLOCKAGENT_GUEST_ACCEL,BLOCKAGENT_POWER_CUTS,BLOCKAGENT_MODEL_SEED,BLOCKAGENT_MODEL_STEPS
KEPT := $(KEPT),XDG_CACHE_HOME,http_proxy,https_proxy
SUDO := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env=$(KEPT))
# A private mount namespace takes the mounts with it, even when a test is killed.
AS_ROOT = $(SUDO) unshare --mount --propagation private

# With any other choice of packages, cargo picks other features and builds the dependencies again.
CARGO_FLAGS = --locked --workspace \
    --features blockagent/crash-points,blockagent-controller/crash-points

define install_packages
@missing=$$(for package in $(1); do \
    dpkg-query -W -f '$${db:Status-Status}\n' $$package 2>/dev/null | grep -qx installed \
        || echo $$package; \
done); \
if [ -z "$$missing" ]; then :; \
elif command -v apt-get >/dev/null; then \
    echo Installing $$missing; \
    $(SUDO) apt-get update -qq; \
    $(SUDO) env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq -y --no-install-recommends $$missing; \
else \
    echo "This is not Debian. If a step fails, install the equivalents of:" $$missing; \
fi
endef

.DEFAULT_GOAL = build
.NOTPARALLEL:
include $(wildcard */*.mk tests/tests/*/*.mk)

.PHONY: build demo test bench lint deps build-deps test-build $(LINTS) $(TEST_TIERS)

build: build-deps
	cargo build --locked --release

demo: build-deps
	cargo build --locked --workspace --bins --example demo
	$(AS_ROOT) $(TARGET_DIR)/debug/examples/demo

test: lint $(TEST_TIERS)

bench: build-deps
	$(call install_packages,fio qemu-utils time)
	cargo build --locked --workspace --release --bins
	$(AS_ROOT) $(TARGET_DIR)/release/blockagent-bench $(BENCH)

build-deps:
	@command -v cargo >/dev/null \
	    || { echo "cargo is not on PATH. Install Rust 1.95 or later: https://rustup.rs"; exit 1; }
	$(call install_packages,$(BUILD_PACKAGES) $(RUN_PACKAGES))

deps: build-deps
	$(call install_packages,$(TEST_PACKAGES))

lint: $(LINTS)

lint-format: deps
	cargo fmt --all --check

lint-rust: deps
	cargo clippy $(CARGO_FLAGS) --all-targets -- -D warnings

# A script is any file whose first line names sh or bash.
lint-shell: deps
	find . \( -name .git -o -name target \) -prune -o -type f -exec \
	    awk '/^#!.*[\/ ](ba)?sh( |$$)/ { print FILENAME } { nextfile }' {} + | xargs shellcheck

test-build: deps
	cargo build $(CARGO_FLAGS) --all-targets

test-unit: test-build
	cargo test $(CARGO_FLAGS) --lib --bins

# The tests mostly wait for the kernel, so more of them run at once than there are cores.
HOST_TESTS = cargo test $(CARGO_FLAGS) --test host \
    --config 'target."cfg(unix)".runner="$(strip $(AS_ROOT))"' -- --test-threads $$((2 * $$(nproc)))

# CI has no time for these. test-slow runs them.
SLOW_HOST_TESTS = formatting::a_disks_format_killed_at_any_write

test-host: test-build
	$(HOST_TESTS) $(or $(ONLY),$(addprefix --skip ,$(SLOW_HOST_TESTS)))

test-demo: test-build
	$(AS_ROOT) $(TARGET_DIR)/debug/examples/demo

# Shows only that the benchmarks still run.
test-bench: test-build
	$(AS_ROOT) $(TARGET_DIR)/debug/blockagent-bench --scale 0.02
