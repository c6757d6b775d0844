# docs/development.md describes each target.
export PATH := $(CURDIR)/.tools/bin:$(CURDIR)/.tools/go/bin:$(CURDIR)/.tools/node/bin:$(PATH)
export GOTOOLCHAIN := auto
# Without a shell, make would look programs up in the PATH that it was started with.
SHELL := /bin/bash
VENV := $(CURDIR)/.tools/venv/bin

.PHONY: build demo test lint test-go test-e2e test-lab deps clean
.NOTPARALLEL:

build:
	CGO_ENABLED=0 go build -trimpath -buildvcs=false -ldflags '-s -w' -o bin/ ./cmd/...

deps:
	scripts/install-deps server python node registry lint

demo:
	scripts/install-deps server python
	scripts/with-server $(VENV)/python examples/demo.py

test: lint test-go test-e2e

lint: deps
	go vet ./...
	golangci-lint run
	shellcheck -x .ci/run scripts/*
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	$(VENV)/mypy
	npm --prefix e2e/js run --silent lint

test-go: deps
	scripts/with-server go test -race -count=1 ./...

test-e2e: deps
	scripts/with-server $(VENV)/pytest
	scripts/with-server npm --prefix e2e/js test

test-lab:
	scripts/install-deps server python
	scripts/lab

clean:
	rm -rf bin .tools e2e/js/node_modules
