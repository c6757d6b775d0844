version: "2"
linters:
  default: standard
  enable: [bodyclose, depguard, errorlint, forbidigo, gocritic, misspell, nilerr, noctx, nolintlint, revive, unconvert, unparam]
  settings:
    forbidigo:
      analyze-types: true
      forbid:
        - pattern: '^os\.(Rename|File\.Sync)$'
          msg: a durable step needs a fault point; use internal/durable
    nolintlint:
      require-explanation: true
    # The direction of imports, as docs/architecture.md draws it.
    depguard:
      rules:
        leaves:
          files: ["**/vmunit/**", "**/snapshots/**", "**/imagecache/**", "**/guest/**", "!$test"]
          deny:
            - { pkg: agentenv/internal/sandbox, desc: adapters know nothing of the lifecycle }
            - { pkg: agentenv/internal/templates, desc: adapters know nothing of the lifecycle }
            - { pkg: agentenv/httpapi, desc: adapters know nothing of the API }
        lifecycle:
          files: ["**/sandbox/*.go", "**/templates/*.go", "!$test"]
          deny:
            - { pkg: net/http, desc: only httpapi knows HTTP }
  exclusions:
    presets: [std-error-handling]
    rules:
      - { path: '^internal/(durable|setup|guest|bench)/|_test\.go$', linters: [forbidigo] }
formatters:
  enable: [gofmt]
