RELAY_SOURCES := $(wildcard relay/*.c)
TARGETS += $(OUT)/relay
TIDY += tidy-relay

# The guest's packets reach this program, hence the hardening. libslirp 4.9 deprecates calls whose
# replacements 4.7 lacks.
RELAY_FLAGS := -Wno-deprecated-declarations -fstack-protector-strong -fPIE

$(OUT)/relay: $(RELAY_SOURCES) $(wildcard relay/*.h)
	@mkdir -p $(OUT)
	$(CC) $(STRICT) $(CFLAGS) $(RELAY_FLAGS) -pie -Wl,-z,relro,-z,now -pthread -o $@ \
		$(RELAY_SOURCES) -lslirp -lseccomp -lresolv

tidy-relay:
	clang-tidy --quiet $(RELAY_SOURCES) -- $(STRICT) $(RELAY_FLAGS)
