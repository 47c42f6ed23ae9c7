# Builds and installs the Slurm plugin. It changes none of Slurm's own files: see docs/site.md.
PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib/torchpass
BUILD ?= build
# The command, at a path that every node has. Root runs it, so only root should be able to change it.
TORCHPASS ?= $(shell command -v torchpass)
SLURM_BINDIR ?= $(patsubst %/,%,$(dir $(shell command -v scontrol)))
# For a health check that slurmd does not start, if slurm.conf is not where Slurm's commands look.
SLURM_CONF ?=
CPPFLAGS += -I$(SLURM_BINDIR)/../include
CFLAGS ?= -O2 -Wall

TEMPLATES := torchpass.lua cli_filter.lua plugstack.conf health-check
FILL_IN = sed -e 's|@LIBDIR@|$(LIBDIR)|' -e 's|@TORCHPASS@|$(TORCHPASS)|' -e 's|@SLURM_BINDIR@|$(SLURM_BINDIR)|' \
	-e 's|@SLURM_CONF@|$(SLURM_CONF)|'

.PHONY: all install uninstall clean

# Every time, since Slurm refuses a plugin that was built for another release.
all:
	mkdir -p "$(BUILD)"
	$(CC) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) -shared -fPIC -o "$(BUILD)/spank_torchpass.so" spank_torchpass.c -ldl

install: all
	@for path in "$(TORCHPASS)" "$(LIBDIR)" "$(SLURM_BINDIR)" $(if $(SLURM_CONF),"$(SLURM_CONF)"); do \
		printf '%s\n' "$$path" | grep -qx '/[A-Za-z0-9_./+-]*' || { \
		echo "'$$path' is not an absolute path of letters, digits and _./+-. Set TORCHPASS, PREFIX, SLURM_BINDIR and SLURM_CONF." >&2; \
		exit 1; }; done
	for name in $(TEMPLATES); do $(FILL_IN) $$name.in >"$(BUILD)/$$name" || exit; done
	install -d "$(DESTDIR)$(LIBDIR)"
	cd "$(BUILD)" && install -m 644 spank_torchpass.so $(TEMPLATES) "$(DESTDIR)$(LIBDIR)"
	chmod 755 "$(DESTDIR)$(LIBDIR)/health-check"

uninstall:
	cd "$(DESTDIR)$(LIBDIR)" && rm -f spank_torchpass.so $(TEMPLATES)
	rmdir "$(DESTDIR)$(LIBDIR)"

clean:
	rm -rf "$(BUILD)"
