TEST_PACKAGES += clang-format clang-tidy
LINTS += lint-c

lint-c: deps
	clang-format --dry-run --Werror agent/src/latency/*.[ch]
	clang-tidy --quiet agent/src/latency/*.c
