LAUNCHER_SOURCES := $(wildcard launcher/*.c)

# Static, because it runs before every VMM and then needs no loader.
$(OUT)/agentenv-launcher: $(LAUNCHER_SOURCES) $(wildcard launcher/*.h)
	@mkdir -p $(@D)
	$(CC) $(STRICT) $(CFLAGS) -static -o $@ $(LAUNCHER_SOURCES)

tidy-launcher:
	clang-tidy --quiet $(LAUNCHER_SOURCES) -- $(STRICT)

TARGETS += $(OUT)/agentenv-launcher
TIDY += tidy-launcher
