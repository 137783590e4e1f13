# The guest agent: static, against musl, which needs the kernel's headers pointed out.
GUEST_SOURCES := $(wildcard guest/*.c guest/*/*.c)
GUEST_HEADERS := $(wildcard guest/*.h guest/*/*.h)
GUEST_INCLUDES := -Iguest -idirafter /usr/include -idirafter /usr/include/x86_64-linux-gnu

TARGETS += $(OUT)/agent
TIDY += tidy-guest

# Stripped, so that the same source gives the same bytes, and templates, in any folder.
$(OUT)/agent: $(GUEST_SOURCES) $(GUEST_HEADERS)
	@mkdir -p $(OUT)
	musl-gcc $(STRICT) -O2 $(GUEST_INCLUDES) -static -s -o $@.tmp $(GUEST_SOURCES)
	mv $@.tmp $@

tidy-guest:
	clang-tidy --quiet $(GUEST_SOURCES) -- $(STRICT) -nostdlibinc \
		-isystem /usr/include/x86_64-linux-musl $(GUEST_INCLUDES)
