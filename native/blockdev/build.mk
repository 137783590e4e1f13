$(OUT)/agentenv-blockdev: blockdev/main.c
	@mkdir -p $(@D)
	$(CC) $(STRICT) $(CFLAGS) -o $@ $<

tidy-blockdev:
	clang-tidy --quiet blockdev/main.c -- $(STRICT)

TARGETS += $(OUT)/agentenv-blockdev
TIDY += tidy-blockdev
