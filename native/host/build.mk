HOST_SOURCES := $(wildcard host/*.c)
HOST_PACKAGES := fuse3 liburing liblz4 libzstd nettle
HOST_FLAGS := $(STRICT) $(shell pkg-config --cflags $(HOST_PACKAGES))

$(OUT)/host/%.o: host/%.c $(wildcard host/*.h)
	@mkdir -p $(@D)
	$(CC) $(HOST_FLAGS) $(CFLAGS) -fPIC -fvisibility=hidden -c -o $@ $<

# nodelete: a worker thread's exit must not unload the code that the helper's threads still run.
$(OUT)/libagentenv.so: $(HOST_SOURCES:%.c=$(OUT)/%.o)
	$(CC) $(CFLAGS) -shared -pthread -Wl,-z,nodelete -o $@ $^ \
		$(shell pkg-config --libs $(HOST_PACKAGES))

tidy-host:
	clang-tidy --quiet $(HOST_SOURCES) -- $(HOST_FLAGS)

TARGETS += $(OUT)/libagentenv.so
TIDY += tidy-host
