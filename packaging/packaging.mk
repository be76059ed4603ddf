# make package     builds a Debian package and an RPM, in target/package
# make install     installs beneath PREFIX, and beneath DESTDIR if that is set
# make uninstall   removes that again, given the same PREFIX and DESTDIR; volumes stay

PREFIX ?= /usr/local
PACKAGING_PACKAGES = binutils help2man rpm

# The tests of persistent mounts have systemd read their units.
TEST_PACKAGES += systemd

.PHONY: install uninstall package

package: build
	$(call install_packages,$(PACKAGING_PACKAGES))
	packaging/package.sh deb "$(TARGET_DIR)/release" "$(TARGET_DIR)/package"
	packaging/package.sh rpm "$(TARGET_DIR)/release" "$(TARGET_DIR)/package"

# sudo usually hides cargo, and then the programs must have been built already.
install: $(if $(shell command -v cargo),build)
	$(call install_packages,help2man)
	$(if $(DESTDIR),,sh packaging/check-uid.sh)
	$(if $(DESTDIR),,$(SUDO)) packaging/install.sh "$(TARGET_DIR)/release" "$(PREFIX)" "$(DESTDIR)"

uninstall:
	$(if $(DESTDIR),,$(SUDO)) packaging/uninstall.sh "$(PREFIX)" "$(DESTDIR)"
