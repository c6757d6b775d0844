# docs/development.md describes each target.
export PATH := $(CURDIR)/.tools/bin:$(CURDIR)/.tools/go/bin:$(CURDIR)/.tools/node/bin:$(PATH)
export GOTOOLCHAIN := auto
# Without a shell, make would look programs up in the PATH that it was started with.
SHELL := /bin/bash
VENV := $(CURDIR)/.tools/venv/bin

# The tests' servers have a slim base, which is much quicker to make and to copy.
export WITH_SERVER_SLIM := 1
demo bench test-docker: WITH_SERVER_SLIM :=

FRAMEWORKS := $(patsubst examples/frameworks/%/example.py,%,$(wildcard examples/frameworks/*/example.py))

MINUTES ?= 30
PREFIX ?= /usr/local
# It grows with each commit, so that apt takes a newer build for an upgrade.
VERSION ?= 0.1.$(shell git rev-list --count HEAD 2>/dev/null || echo 0)

.PHONY: test-deps dashboard demo-ui test-ui build build-faults deb install uninstall demo test lint test-go test-e2e test-faults soak test-cluster soak-cluster test-slow test-images test-interpreter test-docker test-mcp test-builds test-harbor test-frameworks test-desktop bench bench-images bench-rules bench-volumes bench-history fuzz test-install test-lab test-package test-density test-fast test-sample test-upgrade test-all deps clean
.NOTPARALLEL:

dashboard:
	scripts/install-deps dashboard
	npm --prefix internal/dashboard/web run --silent build

build: dashboard
	CGO_ENABLED=0 go build -trimpath -buildvcs=false -ldflags '-s -w' -o bin/ ./cmd/...

deb:
	scripts/install-deps go nfpm
	rm -rf dist/root dist/*.deb
	scripts/stage dist/root /usr '$(VERSION)'
	VERSION='$(VERSION)' nfpm package --packager deb --target dist/

install uninstall:
	scripts/install-deps $(if $(DESTDIR)$(filter uninstall,$@),go,server)
	rm -rf dist/local
	scripts/stage dist/local '$(abspath $(PREFIX))' '$(VERSION)'
	scripts/install-tree $(if $(filter uninstall,$@),--remove) dist/local '$(abspath $(DESTDIR))'

deps:
	scripts/install-deps server python node registry firewall lint

demo:
	scripts/install-deps server python
	scripts/with-server $(VENV)/python examples/demo.py

demo-ui:
	scripts/install-deps server python firewall
	scripts/demo-ui

test: test-deps lint test-go test-e2e test-sample

# Most installs leave a core idle, on which the linter is compiled meanwhile.
test-deps:
	scripts/install-deps server
	scripts/install-deps golangci & scripts/install-deps python node registry firewall dashboard harbor cluster nspawn browser && wait $$!

test-fast:
	scripts/install-deps go
	scripts/test-fast

# A little of each of the slow suites that guard against losing data: systemd, a cluster, and the fault points.
test-sample: build-faults
	scripts/install-deps server python registry cluster nfpm nspawn browser
	scripts/test-sample

test-all:
	scripts/test-all

# As build has them, so that the dependencies are compiled once for both.
lint: export CGO_ENABLED := 0
lint: export GOFLAGS += -trimpath
lint: deps
	go vet ./...
	golangci-lint run
	golangci-lint run --build-tags faults ./internal/fault
	shellcheck -x .ci/run scripts/* packaging/maintainer/* packaging/docker/entrypoint $$(git ls-files '*.sh')
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	$(VENV)/mypy
	scripts/install-deps harbor
	cd packaging/harbor && $(CURDIR)/.tools/harbor/bin/mypy
	npm --prefix e2e/js run --silent lint
	scripts/install-deps dashboard
	npm --prefix internal/dashboard/web run --silent lint

# lint has run vet, and debug information would only lengthen the compile.
test-go: deps
	scripts/with-server go test -vet=off -gcflags=all=-dwarf=false -race -short -count=1 ./...

# The tests mostly wait for their guests, so the two SDKs' run at once.
test-e2e: export WITH_SERVER_BIN := $(CURDIR)/bin
test-e2e: deps build
	scripts/with-server npm --prefix e2e/js test </dev/null & \
	scripts/test-e2e -m 'not (slow or images or interpreter or docker or mcp or builds or harbor or frameworks or desktop)'; status=$$?; wait $$! && exit $$status

build-faults: dashboard
	scripts/install-deps go
	CGO_ENABLED=0 go build -trimpath -buildvcs=false -ldflags '-s -w' -tags faults -o bin/faults/ ./cmd/...

test-faults: build-faults
	scripts/install-deps server python registry cluster
	WITH_SERVER_BIN=$(CURDIR)/bin/faults scripts/test-e2e e2e/faults.py e2e/cluster/faults_of_bucket.py

soak:
	scripts/install-deps server python registry
	WITH_SERVER_DISK_MIB=6144 WITH_SERVER_SETTINGS=$$(<e2e/soak/settings.toml) PYTHONPATH=e2e scripts/with-server $(VENV)/python -m soak $(MINUTES) $(SEED)

test-cluster:
	scripts/install-deps server python node registry cluster
	scripts/with-server $(VENV)/pytest -rP e2e/cluster/*_tests.py

soak-cluster:
	scripts/install-deps server python registry cluster
	PYTHONPATH=e2e scripts/with-server $(VENV)/python -m cluster.soak $(MINUTES) $(SEED)

test-slow: deps
	scripts/install-deps rollouts
	CGO_ENABLED=0 scripts/with-server go test -trimpath -count=1 ./imagecache/... ./snapshots
	scripts/test-e2e -m slow

test-ui:
	scripts/install-deps server python browser
	CGO_ENABLED=0 go build -trimpath -buildvcs=false -o .tools/bin/ ./internal/testkit/crowd
	scripts/with-server $(VENV)/pytest -rP e2e/ui/*_tests.py

test-upgrade:
	scripts/install-deps server python released
	scripts/with-server $(VENV)/pytest e2e/upgrade.py

test-images:
	scripts/install-deps server python registry images
	scripts/test-e2e -m images -rP

test-interpreter:
	scripts/install-deps server python node
	scripts/with-server --code-interpreter sh -c '$(VENV)/pytest -m interpreter && node --test e2e/js/interpreter.js'

test-docker:
	scripts/install-deps server python registry stack
	scripts/with-server --docker $(VENV)/pytest -rP -m docker

test-mcp:
	scripts/install-deps server python registry mcp
	scripts/with-server --mcp $(VENV)/pytest -m mcp

test-builds:
	scripts/install-deps server python registry
	scripts/with-server --docker $(VENV)/pytest -m builds

test-harbor:
	scripts/install-deps server python registry harbor
	scripts/with-server --docker $(VENV)/pytest -rP -m harbor

test-frameworks:
	scripts/install-deps server python registry frameworks
	set -e; shopt -s nullglob; for name in $(FRAMEWORKS); do \
	  MYPYPATH=examples/frameworks/$$name .tools/frameworks/$$name/bin/mypy --cache-dir .mypy_cache/$$name \
	    examples/frameworks/$$name/*.py e2e/frameworks/*_$${name/-/_}.py; \
	done
	scripts/with-server --code-interpreter $(VENV)/pytest -m frameworks

test-desktop:
	scripts/install-deps server python
	scripts/with-server --desktop $(VENV)/pytest -m desktop

bench:
	scripts/with-server --docker agentenv bench --all
	go test -run '^$$' -bench . ./httpapi ./internal/...

bench-images:
	scripts/install-deps server python registry images
	scripts/with-server $(VENV)/python e2e/bench_images.py

bench-rules bench-volumes bench-history:
	scripts/install-deps server python firewall
	scripts/with-server $(VENV)/python e2e/$(subst -,_,$@).py
	$(if $(filter bench-history,$@),go test -run '^$$' -bench RecordACommand ./httpapi)

fuzz:
	scripts/install-deps go
	scripts/fuzz $(or $(SECONDS_EACH),30)

test-install:
	scripts/install-deps server python lintian
	scripts/test-install

test-lab:
	scripts/install-deps server python
	scripts/lab

test-package:
	scripts/install-deps server python nspawn
	LAB_HOST=container scripts/lab

test-density:
	scripts/install-deps server python nfpm nspawn
	scripts/test-density

clean:
	rm -rf bin dist .tools e2e/js/node_modules internal/dashboard/web/node_modules internal/dashboard/dist/*
