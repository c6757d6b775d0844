version: "2"
linters:
  default: standard
  enable: [bodyclose, depguard, errorlint, gocritic, misspell, nilerr, noctx, nolintlint, revive, unconvert, unparam]
  settings:
    nolintlint:
      require-explanation: true
    # The direction of imports, as docs/architecture.md draws it.
    depguard:
      rules:
        leaves:
          files: ["**/vmunit/**", "**/snapshots/**", "**/imagecache/**", "**/guest/**", "!$test"]
          deny:
            - { pkg: agentenv/sandbox, desc: adapters know nothing of the lifecycle }
            - { pkg: agentenv/templates, desc: adapters know nothing of the lifecycle }
            - { pkg: agentenv/httpapi, desc: adapters know nothing of the API }
        lifecycle:
          files: ["**/sandbox/*.go", "**/templates/*.go", "!$test"]
          deny:
            - { pkg: net/http, desc: only httpapi knows HTTP }
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
