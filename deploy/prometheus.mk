# Installing Debian's Prometheus would start it as a service, so the tests' copy is only unpacked.
# From Debian 13 on, promtool has a package of its own.

PROMETHEUS_DIR = $(TARGET_DIR)/prometheus

.PHONY: prometheus
test-host: prometheus

prometheus: deps
	@if (PATH=/usr/local/bin:/usr/bin; command -v prometheus && command -v promtool) >/dev/null \
	    || [ -x $(TARGET_DIR)/debug/promtool ]; then exit; fi; \
	set -e; \
	apt-cache show prometheus >/dev/null 2>&1 || $(SUDO) apt-get update -qq; \
	rm -rf $(PROMETHEUS_DIR); mkdir -p $(PROMETHEUS_DIR) $(TARGET_DIR)/debug; cd $(PROMETHEUS_DIR); \
	apt-get download -qq prometheus $$(apt-cache pkgnames promtool); \
	for package in *.deb; do dpkg-deb --extract $$package .; done; \
	mv usr/bin/prometheus usr/bin/promtool ../debug; cd ..; rm -rf prometheus
