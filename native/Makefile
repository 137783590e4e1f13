# Builds every native part into out/. Each folder's build.mk adds to TARGETS and to TIDY.
OUT ?= out
CFLAGS ?= -O2 -g
STRICT := -std=c11 -D_GNU_SOURCE -Wall -Wextra -Werror

.DEFAULT_GOAL := all
include $(wildcard */build.mk)

.PHONY: all tidy clean $(TIDY)
all: $(TARGETS)
tidy: $(TIDY)
clean:
	rm -rf $(OUT)
