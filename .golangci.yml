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
    # Imports run down the list in docs/architecture.md. A rule refuses a level to every file that is neither on it nor above it.
    depguard:
      rules:
        cli:
          files: ["!$test", "!**/cmd/**", "!**/internal/testkit/**", "!**/internal/cli/**"]
          deny: [{ pkg: agentenv/internal/cli }]
        daemon:
          files: ["!$test", "!**/cmd/**", "!**/internal/testkit/**", "!**/internal/cli/**", "!**/internal/daemon/**", "!**/internal/bench/**", "!**/internal/fsck/**"]
          deny: [{ pkg: agentenv/internal/daemon }, { pkg: agentenv/internal/bench }, { pkg: agentenv/internal/fsck }]
        mcpserver:
          files: ["!$test", "!**/internal/cli/**"]
          deny: [{ pkg: agentenv/internal/mcpserver }]
        httpapi:
          files: ["!$test", "!**/cmd/**", "!**/internal/testkit/**", "!**/internal/cli/**", "!**/internal/daemon/**", "!**/internal/bench/**", "!**/internal/fsck/**", "!**/internal/mcpserver/**", "!**/httpapi/**"]
          deny: [{ pkg: agentenv/httpapi }]
        service:
          files: ["!$test", "!**/cmd/**", "!**/internal/testkit/**", "!**/internal/cli/**", "!**/internal/daemon/**", "!**/internal/bench/**", "!**/internal/fsck/**", "!**/internal/mcpserver/**", "!**/httpapi/**", "!**/internal/service/**"]
          deny: [{ pkg: agentenv/internal/service }]
        cluster:
          files: ["!$test", "!**/cmd/**", "!**/internal/testkit/**", "!**/internal/cli/**", "!**/internal/daemon/**", "!**/internal/bench/**", "!**/internal/fsck/**", "!**/internal/mcpserver/**", "!**/httpapi/**", "!**/internal/service/**", "!**/internal/cluster/**"]
          deny: [{ pkg: agentenv/internal/cluster }]
        build:
          files: ["!$test", "!**/cmd/**", "!**/internal/testkit/**", "!**/internal/cli/**", "!**/internal/daemon/**", "!**/internal/bench/**", "!**/internal/fsck/**", "!**/internal/mcpserver/**", "!**/httpapi/**", "!**/internal/service/**", "!**/internal/cluster/**", "!**/internal/build/**"]
          deny: [{ pkg: agentenv/internal/build }]
        templates:
          files: ["!$test", "!**/cmd/**", "!**/internal/testkit/**", "!**/internal/cli/**", "!**/internal/daemon/**", "!**/internal/bench/**", "!**/internal/fsck/**", "!**/internal/mcpserver/**", "!**/httpapi/**", "!**/internal/service/**", "!**/internal/cluster/**", "!**/internal/build/**", "!**/internal/templates/**"]
          deny: [{ pkg: agentenv/internal/templates }]
        sandbox:
          files: ["!$test", "!**/cmd/**", "!**/internal/testkit/**", "!**/internal/cli/**", "!**/internal/daemon/**", "!**/internal/bench/**", "!**/internal/fsck/**", "!**/internal/mcpserver/**", "!**/httpapi/**", "!**/internal/service/**", "!**/internal/cluster/**", "!**/internal/build/**", "!**/internal/templates/**", "!**/internal/sandbox/**"]
          deny: [{ pkg: agentenv/internal/sandbox }]
        engine:
          files: ["!$test", "!**/cmd/**", "!**/internal/testkit/**", "!**/internal/cli/**", "!**/internal/daemon/**", "!**/internal/bench/**", "!**/internal/fsck/**", "!**/internal/mcpserver/**", "!**/httpapi/**", "!**/internal/service/**", "!**/internal/cluster/**", "!**/internal/build/**", "!**/internal/templates/**", "!**/internal/sandbox/**", "!**/internal/engine/**"]
          deny: [{ pkg: agentenv/internal/engine }]
        admission:
          files: ["!$test", "!**/cmd/**", "!**/internal/testkit/**", "!**/internal/cli/**", "!**/internal/daemon/**", "!**/internal/bench/**", "!**/internal/fsck/**", "!**/internal/mcpserver/**", "!**/httpapi/**", "!**/internal/service/**", "!**/internal/cluster/**", "!**/internal/build/**", "!**/internal/templates/**", "!**/internal/sandbox/**", "!**/internal/engine/**", "!**/internal/admission/**", "!**/internal/collector/**"]
          deny: [{ pkg: agentenv/internal/admission }, { pkg: agentenv/internal/collector }]
        testkit:
          files: ["!$test", "!**/internal/testkit/**"]
          deny: [{ pkg: agentenv/internal/testkit, desc: stand-ins are for tests only }]
        # The adapters know nothing of each other.
        vmunit:
          files: ["**/vmunit/**", "!$test"]
          deny: [{ pkg: agentenv/snapshots }, { pkg: agentenv/imagecache }, { pkg: agentenv/internal/guest }]
        snapshots:
          files: ["**/snapshots/**", "!$test"]
          deny: [{ pkg: agentenv/vmunit }, { pkg: agentenv/imagecache }, { pkg: agentenv/internal/guest }]
        imagecache:
          files: ["**/imagecache/**", "!$test"]
          deny: [{ pkg: agentenv/vmunit }, { pkg: agentenv/snapshots }, { pkg: agentenv/internal/guest }]
        guest:
          files: ["**/internal/guest/**", "!$test"]
          deny: [{ pkg: agentenv/vmunit }, { pkg: agentenv/snapshots }, { pkg: agentenv/imagecache }]
        http:
          files: ["**/internal/{service,build,templates,sandbox,engine,admission,collector}/**", "!$test"]
          deny: [{ pkg: net/http, desc: only httpapi knows HTTP }]
  exclusions:
    presets: [std-error-handling]
    rules:
      - { path: '^internal/(durable|setup|guest|bench)/|_test\.go$', linters: [forbidigo] }
      # A stand-in's methods are documented on the real thing.
      - { path: '^internal/testkit/fake', linters: [revive], text: exported }
formatters:
  enable: [gofmt]
