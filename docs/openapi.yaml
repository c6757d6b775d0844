openapi: 3.1.0
info:
  title: agentenv
  version: "1"
  description: >-
    The control API, which is compatible with E2B's. What E2B does not have is marked x-agentenv-extension.
    GET /health, /.well-known/jwks.json and /.well-known/openid-configuration need no key. The content API of volumes,
    below /volumecontent, takes a volume's token; see volumes.md. Requests for a sandbox's ports, its agent included, go to the proxy instead; see e2b.md.
    Unknown fields of a request are ignored, except inside network, iam and volumeMounts.
  license: { name: Apache-2.0, identifier: Apache-2.0 }
security: [{ key: [] }, { bearer: [] }]
paths:
  /sandboxes:
    post: &create
      summary: Start a sandbox. The default timeout is 15 s, and 300 s under /v2
      parameters:
        - name: Idempotency-Key
          in: header
          description: A repeat within a day gives the same sandbox
          schema: { type: string, pattern: "^[a-z0-9-]{1,255}$" }
      requestBody: { content: { application/json: { schema: { $ref: "#/components/schemas/Create" } } } }
      responses:
        "201": &connection
          description: How to reach the sandbox
          content: { application/json: { schema: { $ref: "#/components/schemas/Connection" } } }
        default: &error
          description: >-
            400 bad input, 401 no valid key, 403 not allowed by role or quota, 404 unknown or lost, 409 wrong state, 413 body over 1 MiB, 429 no room,
            501 not supported, 503 not set up or guest silent, 507 disk full
          content: { application/json: { schema: { $ref: "#/components/schemas/Error" } } }
    get:
      summary: List running sandboxes
      parameters:
        - &metadata { name: metadata, in: query, description: "key=value pairs joined by &", schema: { type: string } }
      responses: &sandboxes
        "200":
          description: Newest first. In a paged list the header X-Next-Token is set if there are more
          content: { application/json: { schema: { type: array, items: { $ref: "#/components/schemas/Listed" } } } }
        default: *error
  /v2/sandboxes:
    post: *create
    get:
      summary: List sandboxes
      parameters:
        - *metadata
        - name: state
          in: query
          description: By default running and paused
          x-agentenv-extension: lost, for the sandboxes whose VMs ended unasked
          explode: false
          schema: { type: array, items: { enum: [running, paused, lost] } }
        - { name: template, in: query, schema: { type: string } }
        - { name: idPrefix, in: query, schema: { type: string }, x-agentenv-extension: only the sandboxes whose IDs start so }
        - { name: startedAfter, in: query, schema: &time { type: string, format: date-time } }
        - &order { name: order, in: query, schema: { enum: [asc, desc], default: desc } }
        - &limit { name: limit, in: query, schema: { type: integer, minimum: 1, maximum: 100, default: 100 } }
        - &next { name: nextToken, in: query, schema: { type: string } }
      responses: *sandboxes
  /sandboxes/{id}:
    parameters: &id [{ name: id, in: path, required: true, schema: { type: string } }]
    get:
      summary: Describe a sandbox. The 404 for a lost one gives the reason
      responses:
        "200":
          description: The sandbox
          content: { application/json: { schema: { $ref: "#/components/schemas/Detail" } } }
        default: *error
    delete:
      summary: Kill a sandbox and delete what it has stored
      responses: &done
        "204": { description: Done }
        default: *error
  /sandboxes/{id}/connect: &connect
    parameters: *id
    post:
      summary: Resume a paused sandbox (201), or extend the deadline of a running one (200)
      requestBody:
        content:
          application/json:
            schema:
              properties:
                timeout: &timeout { type: integer, minimum: 1, description: Seconds from now }
                memory: { type: boolean, default: true, description: "False starts afresh from the disk, also a lost sandbox that has diskKept" }
                cpuCount: { type: integer, description: "Up to maxCpuCount, or any from the disk. Ignored if it is running" }
                memoryMB: { type: integer, description: "Steps of 128 more up to maxMemoryMB, or any from the disk. Ignored if it is running" }
                diskSizeMB: { type: integer, x-agentenv-extension: a larger disk in a start from the disk }
      responses: { "200": *connection, "201": *connection, default: *error }
  /v2/sandboxes/{id}/connect: *connect
  /sandboxes/{id}/timeout:
    parameters: *id
    post:
      summary: Move a running sandbox's deadline
      requestBody:
        content: { application/json: { schema: { required: [timeout], properties: { timeout: { type: integer, minimum: 0 } } } } }
      responses: *done
  /sandboxes/{id}/pause:
    parameters: *id
    post:
      summary: Store a sandbox and end its VM. It is on disk when this answers
      requestBody:
        content:
          application/json:
            schema:
              properties:
                memory: &memory { type: boolean, default: true, description: False keeps only the disk }
                requireHealthyGuest: { type: boolean, default: false }
      responses: *done
  /sandboxes/{id}/paused-retention:
    parameters: *id
    put:
      summary: Set how long a sandbox may stay paused
      requestBody:
        content:
          application/json:
            schema: { properties: { pausedRetentionSeconds: &retention { type: [integer, "null"], minimum: 3600 } } }
      responses: *done
  /sandboxes/{id}/rollback:
    parameters: *id
    post:
      summary: Make a running, paused or lost sandbox run on from a snapshot, under the same ID
      x-agentenv-extension: true
      requestBody:
        content:
          application/json:
            schema:
              properties:
                snapshotID: { type: string, description: By default its own last pause or snapshot }
                timeout: { type: integer, description: By default its deadline if it is running and else 300 }
                memory: { type: boolean, default: true }
      responses:
        "200": { description: Running, content: { application/json: { schema: { $ref: "#/components/schemas/Connection" } } } }
        "409": { description: It has had no pause or snapshot }
  /sandboxes/{id}/fork:
    parameters: *id
    post:
      summary: Start copies of a running sandbox from one capture
      requestBody:
        content:
          application/json:
            schema:
              properties:
                timeout: *timeout
                count: { type: integer, minimum: 1, maximum: 256, default: 1, x-agentenv-extension: counts above 20 }
                metadata: &labels
                  type: object
                  additionalProperties: { type: [string, "null"] }
                  description: Keys to set, or with null to remove. Those that start with agentenv. are refused
                  x-agentenv-extension: true
                allowPaused: &allowPaused { type: boolean, x-agentenv-extension: "take a paused sandbox as it is stored, and leave it paused" }
      responses:
        "201":
          description: One outcome for each child
          content: { application/json: { schema: { type: array, items: { $ref: "#/components/schemas/Forked" } } } }
        default: *error
  /sandboxes/{id}/network:
    parameters: *id
    put:
      summary: Replace a sandbox's egress rules
      requestBody:
        content:
          application/json:
            schema:
              properties:
                allowOut: &ranges { type: array, maxItems: 512, items: { type: string, description: "An address or a CIDR range, or in allowOut a domain" } }
                denyOut: *ranges
                dnsServers: &servers { type: array, items: { type: string }, maxItems: 10 }
                allow_internet_access: &flag { type: boolean }
      responses: *done
  /sandboxes/{id}/mirror:
    parameters: *id
    put:
      summary: Let Docker in a running sandbox pull the team's images from the host's cache, until its VM or the API service ends
      requestBody:
        content:
          application/json:
            schema:
              properties:
                images: { type: array, items: { type: string }, description: References for which the mirror's own are wanted }
                logins: &logins
                  description: By registry. They stay on the host
                  additionalProperties: { properties: { username: { type: string }, password: { type: string } } }
                pull: { type: boolean, description: Resolve tags afresh }
      responses:
        "200":
          description: How to use it
          content:
            application/json:
              schema:
                properties:
                  images: { additionalProperties: { type: string }, description: What to give docker pull for each reference }
                  sourcePolicy: { type: object, description: The content of the file that EXPERIMENTAL_BUILDKIT_SOURCE_POLICY names }
        default: *error
    delete: { summary: End that, responses: *done }
  /sandboxes/{id}/metrics:
    parameters: *id
    get:
      summary: The guest's use of CPU, memory and disk, every 5 s of its last running hour
      parameters:
        - { name: start, in: query, description: Unix seconds, schema: &number { type: integer } }
        - { name: end, in: query, description: Unix seconds, schema: *number }
      responses:
        "200":
          description: Oldest first
          content: { application/json: { schema: { type: array, items: { $ref: "#/components/schemas/Metric" } } } }
        default: *error
  /sandboxes/{id}/cost:
    parameters: *id
    get:
      summary: What a running or paused sandbox takes of its host, as the host measures it
      x-agentenv-extension: the whole route
      responses:
        "200": { description: The figures, content: { application/json: { schema: { $ref: "#/components/schemas/Cost" } } } }
        default: *error
  /sandboxes/{id}/logs:
    parameters: *id
    get:
      summary: A sandbox's changes of state, its commands and its console
      parameters:
        - { name: start, in: query, description: Unix milliseconds, schema: *number }
        - { name: limit, in: query, schema: { type: integer, default: 1000 } }
      responses:
        "200":
          description: Oldest first, in both of E2B's forms
          content:
            application/json:
              schema:
                properties:
                  logEntries: { type: array, items: { $ref: "#/components/schemas/LogEntry" } }
                  logs: { type: array, items: { properties: { timestamp: *time, line: &text { type: string } } } }
        default: *error
  /sandboxes/{id}/commands:
    parameters: *id
    get:
      summary: What a sandbox was asked to do, also while it is paused and for a time after it has ended
      x-agentenv-extension: the whole route
      parameters:
        - { name: last, in: query, description: Only so many from the end, schema: *number }
        - { name: inherited, in: query, schema: { type: boolean, default: true } }
      responses:
        "200":
          description: Oldest first
          content: { application/json: { schema: { type: array, items: { $ref: "#/components/schemas/HistoryEntry" } } } }
        default: *error
  /sandboxes/{id}/ending:
    parameters: *id
    get:
      summary: Why and when a sandbox has ended. 409 if it has not
      x-agentenv-extension: the whole route
      responses:
        "200": { description: What is kept of it, content: { application/json: { schema: { $ref: "#/components/schemas/Ending" } } } }
        default: *error
  /sandboxes/{id}/metadata:
    parameters: *id
    patch:
      summary: Change the metadata of a sandbox in any state
      x-agentenv-extension: the whole route
      requestBody: { content: { application/json: { schema: *labels } } }
      responses:
        "200": { description: All of its metadata, content: { application/json: { schema: { additionalProperties: *text } } } }
        default: *error
  /sandboxes/{id}/diff:
    parameters: *id
    get:
      summary: The files that a sandbox has added, changed, deleted and renamed. A paused one stays paused
      x-agentenv-extension: the whole route
      parameters:
        - { name: against, in: query, description: "A sandbox, snapshot or template of the same image. By default its own create or fork", schema: *text }
        - { name: path, in: query, schema: { type: string, default: / } }
        - { name: patch, in: query, schema: *flag }
      responses:
        "200":
          description: In the order of their paths
          content: { application/json: { schema: { type: array, items: { $ref: "#/components/schemas/FileChange" } } } }
        default: *error
  /sandboxes/{id}/archive:
    parameters: *id
    get: &archive
      summary: A file or folder as a tar whose first entry is ".". What is paused stays paused
      x-agentenv-extension: the whole route
      parameters: [{ name: path, in: query, schema: *text }, { name: username, in: query, schema: *text }]
      responses:
        "200": { description: The connection is broken if it is not whole, content: { application/x-tar: {} } }
        default: *error
  /sandboxes/{id}/export:
    parameters: *id
    get: &export
      summary: The files as the configuration and the layers of an OCI image
      x-agentenv-extension: the whole route
      responses:
        "200":
          description: >-
            The part head is JSON with config, origin, and base, which has the diffID and size of each layer of the image.
            Then come the uncompressed tars: top, and base once for each layer, the lowest first.
            The last part is end, or else error with the reason why the part before it is not whole
          content: { multipart/form-data: {} }
        default: *error
  /sandboxes/{id}/snapshots:
    parameters: *id
    post:
      summary: Make a template of a running sandbox, which goes on
      requestBody: { content: { application/json: { schema: { properties: { name: *text, memory: *memory, metadata: *labels, allowPaused: *allowPaused } } } } }
      responses:
        "201":
          description: It is on disk
          content: { application/json: { schema: { $ref: "#/components/schemas/Snapshot" } } }
        default: *error
  /snapshots:
    get:
      summary: List snapshots
      parameters: [{ name: sandboxID, in: query, schema: *text }, { name: name, in: query, schema: *text }, *metadata, *order, *limit, *next]
      responses:
        "200":
          description: One page
          content: { application/json: { schema: { type: array, items: { $ref: "#/components/schemas/Snapshot" } } } }
        default: *error
  /templates:
    get:
      summary: List the templates that are not only snapshots
      responses: &templates
        "200":
          description: Newest first
          content: { application/json: { schema: { type: array, items: { $ref: "#/components/schemas/Template" } } } }
        default: *error
  /v2/templates:
    get: { summary: The same in pages, parameters: [*order, *limit, *next], responses: *templates }
  /v2/templates/{ref}:
    parameters: &ref [{ name: ref, in: path, required: true, description: "An ID or a name, optionally with :tag", schema: *text }]
    get:
      summary: Describe a template
      responses:
        "200":
          description: The template
          content: { application/json: { schema: { $ref: "#/components/schemas/Template" } } }
        default: *error
  /templates/aliases/{ref}:
    parameters: *ref
    get:
      summary: Find a template by name
      responses:
        "200":
          description: Its ID
          content: { application/json: { schema: { properties: { templateID: *text, public: *flag } } } }
        default: *error
  /templates/{ref}/archive: { parameters: *ref, get: *archive }
  /templates/{ref}/export: { parameters: *ref, get: *export }
  /templates/{ref}/tags:
    parameters: *ref
    get:
      summary: List a template's tags
      responses:
        "200":
          description: Each tag with its build
          content:
            application/json:
              schema: { type: array, items: { properties: { tag: *text, buildID: *text, createdAt: *time } } }
        default: *error
  /templates/{ref}/builds:
    parameters: *ref
    get:
      summary: List a template's builds
      parameters: [{ name: statuses, in: query, schema: *text }, { name: tags, in: query, schema: *text }, *order, *limit, *next]
      responses:
        "200":
          description: One page
          content: { application/json: { schema: { type: array, items: { $ref: "#/components/schemas/Build" } } } }
        default: *error
  /v3/templates:
    post:
      summary: Reserve the IDs of a build
      requestBody: { content: { application/json: { schema: { $ref: "#/components/schemas/Reserve" } } } }
      responses:
        "202": { description: The IDs, content: { application/json: { schema: { $ref: "#/components/schemas/Reserved" } } } }
        default: *error
  /templates/{ref}/files/{hash}:
    parameters: [&templateID { name: ref, in: path, required: true, description: The template's ID, schema: *text }, { name: hash, in: path, required: true, schema: *text }]
    get:
      summary: Ask whether the archive of a COPY is here. The URL takes a PUT of it, without a key, for two hours
      responses:
        "201": { description: The link, content: { application/json: { schema: { properties: { present: *flag, url: *text } } } } }
        default: *error
  /v2/templates/{ref}/builds/{buildID}:
    parameters: &build [*templateID, { name: buildID, in: path, required: true, schema: *text }]
    post:
      summary: Start a build
      requestBody: { content: { application/json: { schema: { $ref: "#/components/schemas/Recipe" } } } }
      responses: { "202": { description: It has started }, default: *error }
  /templates/{ref}/builds/{buildID}/status:
    parameters: *build
    get:
      summary: A build's status and log
      parameters: [{ name: logsOffset, in: query, schema: *number }, { name: limit, in: query, schema: *number }]
      responses:
        "200": { description: One page, content: { application/json: { schema: { $ref: "#/components/schemas/BuildStatus" } } } }
        default: *error
  /templates/{ref}/builds/{buildID}/cancel:
    parameters: *build
    post: { summary: "End a job, unless it has finished", responses: *done }
  /templates/tags:
    post:
      summary: Give a build more tags
      requestBody: { content: { application/json: { schema: { properties: { target: *text, tags: &tags { type: array, items: *text } } } } } }
      responses:
        "201": { description: Done, content: { application/json: { schema: { properties: { buildID: *text, tags: *tags } } } } }
        default: *error
    delete:
      summary: Remove tags
      requestBody: { content: { application/json: { schema: { properties: { name: *text, tags: *tags } } } } }
      responses: *done
  /templates/{ref}:
    parameters: *ref
    delete: { summary: "Delete a template or snapshot, or with a tag one build of it", responses: *done }
  /tree:
    get:
      summary: How the team's sandboxes and snapshots descend from each other, ended ones too
      x-agentenv-extension: the whole route
      parameters: [{ name: of, in: query, description: A sandbox or a snapshot. By default the tree with the latest start, schema: *text }]
      responses:
        "200":
          description: Up to 5,000 of the tree's size nodes, each parent before its children, and the roots of the 100 latest trees
          content:
            application/json:
              schema:
                properties:
                  nodes:
                    type: array
                    items:
                      properties:
                        { id: *text, parentID: *text, state: { enum: [running, paused, lost, ended, snapshot] }, template: *text, at: *time,
                          metadata: { description: Up to 16 pairs whose keys and values have up to 80 bytes } }
                  size: *number
                  roots: { type: array, items: { properties: { id: *text, template: *text, size: *number, latest: *time } } }
        default: *error
  /builds:
    get:
      summary: List the team's recent jobs, also those whose templates do not exist yet
      x-agentenv-extension: the whole route
      parameters: [*order, *limit, *next]
      responses:
        "200":
          description: One page
          content:
            application/json:
              schema:
                type: array
                items: { properties: { templateID: *text, buildID: *text, name: *text, status: *text, createdAt: *time, updatedAt: *time } }
        default: *error
  /host:
    get:
      summary: The release, VMM, capacity and image cache of the host that answers. It needs the operator's key
      x-agentenv-extension: the whole route
      responses: { "200": { description: The figures, content: { application/json: {} } }, default: *error }
  /sign-in-codes:
    post:
      summary: Make a code that gets a session for the caller's key, once and within ten minutes. A key of any role may
      x-agentenv-extension: the whole route
      responses: { "201": { description: The code, content: { application/json: { schema: { properties: { code: *text } } } } }, default: *error }
  /session:
    post:
      summary: Trade a code, sent in place of a key, for a token that stands in for that key for a week
      x-agentenv-extension: the whole route
      responses: { "201": { description: The token, content: { application/json: { schema: { properties: { token: *text } } } } }, default: *error }
    get:
      summary: Whose the caller's key or token is
      x-agentenv-extension: the whole route
      responses:
        "200": { description: The caller, content: { application/json: { schema: { properties: { team: *text, role: *text, keyID: *text, operator: *flag } } } } }
        default: *error
    delete: { summary: End the session whose token the caller has, x-agentenv-extension: the whole route, responses: *done }
  /metrics:
    get:
      summary: The server's metrics, for Prometheus
      x-agentenv-extension: the whole route
      responses:
        "200": { description: Prometheus's text format }
        default: *error
  /gc:
    post: { summary: Delete what nothing refers to now, x-agentenv-extension: the whole route, responses: *done }
  /teams:
    get:
      summary: List the caller's team, or for the operator all
      x-agentenv-extension: the whole route
      responses:
        "200": { description: All of them, content: { application/json: { schema: { type: array, items: &team { $ref: "#/components/schemas/Team" } } } } }
        default: *error
    post:
      summary: Make a team, from a name and optionally a quota. For the operator
      x-agentenv-extension: the whole route
      requestBody: { content: { application/json: { schema: *team } } }
      responses: { "201": { description: Made }, default: *error }
  /teams/{id}:
    parameters: &named [{ name: id, in: path, required: true, schema: *text }]
    delete: { summary: Delete a team with all that it owns. For the operator, x-agentenv-extension: the whole route, responses: *done }
  /teams/{id}/quota:
    parameters: *named
    put:
      summary: Replace a team's quota. For the operator
      x-agentenv-extension: the whole route
      requestBody: { content: { application/json: { schema: { $ref: "#/components/schemas/Quota" } } } }
      responses: *done
  /nodes:
    get:
      summary: List the nodes of the cluster. For the team default
      x-agentenv-extension: the whole route
      responses:
        "200": { description: All of them, content: { application/json: { schema: { type: array, items: { $ref: "#/components/schemas/Node" } } } } }
        default: *error
  /nodes/{id}:
    parameters: *named
    delete: { summary: Give a lost node up for good. For the operator, x-agentenv-extension: the whole route, responses: *done }
  /nodes/{id}/drain:
    parameters: *named
    post: { summary: Move a node's sandboxes away. For the operator, x-agentenv-extension: the whole route, responses: *done }
    delete: { summary: Give it sandboxes again. For the operator, x-agentenv-extension: the whole route, responses: *done }
  /api-keys:
    get:
      summary: List a team's keys. For its admins
      x-agentenv-extension: the whole route
      parameters: [{ name: team, in: query, schema: *text }]
      responses:
        "200": { description: All of them, content: { application/json: { schema: { type: array, items: &key { $ref: "#/components/schemas/Key" } } } } }
        default: *error
    post:
      summary: Make a key, from optionally a team, role, name and expiresAt. For the team's admins
      x-agentenv-extension: the whole route
      requestBody: { content: { application/json: { schema: *key } } }
      responses:
        "201": { description: The only answer that has the key itself, content: { application/json: { schema: *key } } }
        default: *error
  /api-keys/{id}:
    parameters: *named
    delete: { summary: Revoke a key, x-agentenv-extension: the whole route, responses: *done }
  /secrets:
    get:
      summary: List the team's secrets, without their values
      parameters: [*order, *limit, *next]
      responses:
        "200": { description: Newest first, content: { application/json: { schema: { type: array, items: { $ref: "#/components/schemas/Secret" } } } } }
        default: *error
    post:
      summary: Make a secret. A name that is taken gets 409
      requestBody: &secretValue { content: { application/json: { schema: { $ref: "#/components/schemas/SecretValue" } } } }
      responses:
        "201": &secret { description: The secret, content: { application/json: { schema: { $ref: "#/components/schemas/Secret" } } } }
        default: *error
  /secrets/{id}:
    parameters: [{ name: id, in: path, required: true, description: Its ID or its name, schema: *text }]
    get:
      summary: Describe a secret
      responses: { "200": *secret, default: *error }
    post:
      summary: Give a secret a new value, and new metadata if that is sent
      requestBody: *secretValue
      responses: { "200": *secret, default: *error }
    delete:
      summary: Delete a secret
      responses: *done
  /volumes:
    get:
      summary: List the team's volumes, without their tokens
      responses:
        "200": { description: Oldest first, content: { application/json: { schema: { type: array, items: { $ref: "#/components/schemas/Volume" } } } } }
        default: *error
    post:
      summary: Make a volume
      requestBody:
        content:
          application/json:
            schema: { required: [name], properties: { name: *text, sizeMB: { type: integer, x-agentenv-extension: by default volumes.size_mib } } }
      responses:
        "201": &volume { description: The volume, content: { application/json: { schema: { $ref: "#/components/schemas/Volume" } } } }
        default: *error
  /volumes/{id}:
    parameters: *id
    get:
      summary: Describe a volume, with a token that has the rights of the caller's key
      responses: { "200": *volume, default: *error }
    patch:
      summary: Change a volume's size
      x-agentenv-extension: true
      requestBody: { content: { application/json: { schema: { required: [sizeMB], properties: { sizeMB: *number } } } } }
      responses: { "200": *volume, default: *error }
    delete:
      summary: Delete a volume with its files
      responses: *done
components:
  securitySchemes:
    key: { type: apiKey, in: header, name: X-API-Key }
    bearer: { type: http, scheme: bearer, x-agentenv-extension: the same key in the Authorization header }
  schemas:
    Error:
      properties: { code: *number, message: *text, error_code: *text }
    Create:
      required: [templateID]
      properties:
        templateID: { type: string, x-agentenv-extension: An image reference that starts with its registry }
        timeout: *timeout
        # The key agentenv.init chooses what starts in the guest: none, entrypoint or systemd.
        # agentenv.cmd, a JSON array, replaces the image's CMD. agentenv.defaults=docker gives it Docker's default user and folder.
        metadata: &pairs { type: object, additionalProperties: *text }
        envVars: *pairs
        cpuCount: { type: integer, description: A snapshot keeps its own unless it is resizable. Also as the metadata agentenv.cpus }
        memoryMB: { type: integer, description: Likewise; agentenv.memory_mib }
        diskSizeMB: { type: integer, description: Likewise; agentenv.disk_mib, x-agentenv-extension: true }
        autoPause: *flag
        autoPauseMemory: *memory
        autoResume: { properties: { enabled: *flag } }
        pausedRetentionSeconds: *retention
        allow_internet_access: *flag
        network: { $ref: "#/components/schemas/Network" }
        volumeMounts: &mounts { type: array, maxItems: 16, items: { $ref: "#/components/schemas/VolumeMount" } }
        mcp: { description: Not stored. The SDK starts the gateway itself }
        iam:
          properties:
            tokens: { type: object, additionalProperties: { properties: { audience: *text, tokenType: { const: JWT-SVID } } } }
    VolumeMount:
      additionalProperties: false
      properties: { name: *text, path: *text }
    Volume:
      properties:
        volumeID: *text
        name: *text
        token: *text
        team: { type: string, x-agentenv-extension: whose it is }
        sizeMB: { type: integer, x-agentenv-extension: the most that it can hold }
        usedBytes: { type: integer, x-agentenv-extension: missing while its node does not answer }
        node: { type: string, x-agentenv-extension: the node that has its files }
        createdAt: { type: string, format: date-time, x-agentenv-extension: when it was made }
    SecretValue:
      required: [value]
      properties: { name: *text, value: *text, metadata: *pairs, randomizedPlaceholder: *flag }
    Secret:
      properties:
        { secretID: *text, name: *text, currentVersion: *number, metadata: *pairs, placeholder: *text, randomizedPlaceholder: *flag,
          createdAt: *time, updatedAt: *time }
    EgressProxy:
      additionalProperties: false
      required: [address]
      properties:
        address: { type: string, description: The host and port of a SOCKS5 proxy }
        username: *text
        password: &writeOnly { type: string, writeOnly: true }
        tls: { properties: { enabled: *flag, serverName: *text, caCert: *writeOnly } }
    Network:
      additionalProperties: false
      properties:
        allowPublicTraffic: *flag
        exposeLocalhostPorts: *flag
        maskRequestHost: *text
        httpsPorts: { type: array, items: *number }
        allowOut: *ranges
        denyOut: *ranges
        dnsServers: *servers
        rules:
          type: object
          description: For each name or *.suffix, the headers to set on HTTPS requests
          additionalProperties: { type: array, maxItems: 1, items: { properties: { transform: { properties: { headers: *pairs } } } } }
        egressProxy: { $ref: "#/components/schemas/EgressProxy" }
        allow_internet_access: { type: boolean, description: Only in an update }
    Summary:
      properties:
        { sandboxID: *text, templateID: *text, clientID: *text, envdVersion: *text, alias: *text, cpuCount: *number, memoryMB: *number }
    Connection:
      allOf: [{ $ref: "#/components/schemas/Summary" }]
      properties: { envdAccessToken: *text, trafficAccessToken: *text }
    Listed:
      allOf: [{ $ref: "#/components/schemas/Summary" }]
      properties:
        state: { enum: [running, paused, lost] }
        startedAt: *time
        endAt: *time
        diskSizeMB: *number
        metadata: *pairs
        volumeMounts: *mounts
        pausedRetentionSeconds: *retention
        expiresAt: &maybeTime { type: [string, "null"], format: date-time }
        envdUnresponsiveAtPause: *flag
        team: { type: string, x-agentenv-extension: whose it is }
        parentID: { type: string, x-agentenv-extension: the sandbox that it was forked from }
        reason: { type: string, x-agentenv-extension: why it was lost }
        diskKept: { type: boolean, x-agentenv-extension: whether a lost sandbox can start from its disk }
        savedAt: { type: string, format: date-time, x-agentenv-extension: the pause or snapshot that a rollback goes back to }
        uploaded: { type: boolean, x-agentenv-extension: whether that is whole in the bucket }
        node: { type: string, x-agentenv-extension: its node in a cluster }
    Detail:
      allOf: [{ $ref: "#/components/schemas/Listed" }]
      properties:
        envdAccessToken: *text
        allowInternetAccess: *flag
        lifecycle: { properties: { onTimeout: { enum: [kill, pause] }, autoResume: *flag } }
        network: { $ref: "#/components/schemas/Network" }
        pauseMode: { enum: [full, filesystem] }
        maxCpuCount: *number
        maxMemoryMB: *number
    Forked:
      properties:
        sandbox: { $ref: "#/components/schemas/Connection" }
        error: { $ref: "#/components/schemas/Error" }
    Cost:
      properties:
        memoryBytes: { type: integer, description: RAM that its VM shares with no other }
        swappedBytes: { type: integer, description: More such memory that is in swap }
        unitBytes: { type: integer, description: "RAM that its systemd unit is charged for, with page tables and cached files" }
        cpuSeconds: { type: number, description: Since its last start or resume }
        asleep: *flag
        storedBytes: { type: integer, description: Disk space that killing it would free }
    Metric:
      properties:
        timestamp: *time
        timestampUnix: *number
        cpuCount: *number
        cpuUsedPct: { type: number }
        memUsed: *number
        memTotal: *number
        memCache: *number
        diskUsed: *number
        diskTotal: *number
    LogEntry:
      properties: { timestamp: *time, level: *text, message: *text, fields: *pairs }
    Snapshot:
      properties:
        snapshotID: *text
        names: &texts { type: array, items: *text }
        sandboxID: { type: string, x-agentenv-extension: the sandbox that it was taken of }
        createdAt: { type: string, format: date-time, x-agentenv-extension: when it was taken }
        metadata: { additionalProperties: *text, x-agentenv-extension: what its request has given it }
    HistoryEntry:
      properties:
        kind: { enum: [command, code, write, mkdir, move, remove, rollback, cut], description: A cut stands where entries are missing }
        sandboxID: { type: string, description: An ancestor's in an entry that a fork has inherited }
        command: { type: string, description: "The script that an SDK has given to a shell, or else args with spaces between" }
        args: *texts
        code: { type: string, description: A cell for the code interpreter }
        paths: *texts
        user: *text
        cwd: *text
        terminal: *flag
        pid: *number
        startedAt: *time
        endedAt: *time
        running: *flag
        exitCode: *number
        error: *text
        input: *text
        output:
          type: array
          items:
            description: Text of one stream, or else the number of bytes that are left out at this place
            properties: { stream: { enum: [stdout, stderr, pty] }, text: *text, cutBytes: *number }
        outputBytes: { type: integer, description: "The length of all output, kept or not" }
        cut: { type: boolean, description: "The command, code, paths or input are incomplete" }
    Ending:
      properties:
        { sandboxID: *text, templateID: *text, alias: *text, team: *text, parentID: *text, metadata: *pairs, startedAt: *time, endedAt: *time, reason: *text }
    FileChange:
      properties:
        change: { enum: [added, deleted, changed, renamed] }
        path: *text
        what: { type: array, items: { enum: [type, content, target, mode, owner] } }
        old: { $ref: "#/components/schemas/FileState" }
        new: { $ref: "#/components/schemas/FileState" }
        patch: { type: string, description: As git apply reads it }
        noPatch: { type: string, description: "Why there is none, though the content differs" }
    FileState:
      properties:
        path: *text
        pathBytes: { type: string, contentEncoding: base64, description: Set if the path is not UTF-8 }
        type: { enum: [file, directory, symlink, pipe, socket, device, unknown] }
        mode: { type: string, description: In octal }
        uid: *number
        gid: *number
        size: *number
        target: *text
    Quota:
      description: 0 or absent is no limit
      properties:
        { sandboxes: *number, vcpus: *number, memoryMiB: *number, storedMiB: *number, volumeMiB: *number, builds: *number,
          lifetimeSeconds: *number, requestsPerSecond: *number }
    Team:
      properties:
        name: *text
        quota: { $ref: "#/components/schemas/Quota" }
        createdAt: *time
        running: &load { properties: { sandboxes: *number, vcpus: *number, memoryMiB: *number } }
        storedMiB: *number
        volumeMiB: *number
    Node:
      properties:
        { nodeID: *text, name: *text, address: *text, state: { enum: [ready, full, starting, draining, lost] }, vmm: *text,
          capacity: *load, totalMiB: *number, availableMiB: *number, full: *text, running: *load, paused: *number }
    Key:
      properties:
        { id: *text, key: *text, team: *text, role: { enum: [admin, member, read-only] }, name: *text, hint: *text, createdAt: *time, expiresAt: *time }
    Reserve:
      properties:
        { name: *text, alias: *text, tags: *texts, cpuCount: *number, memoryMB: *number, diskSizeMB: *number, minFreeDiskMb: *number, maxCpuCount: *number, maxMemoryMB: *number }
    Reserved:
      properties: { templateID: *text, buildID: *text, names: *texts, aliases: *texts, tags: *texts, public: *flag, maxUploadBytes: *number }
    Recipe:
      properties:
        dockerfile:
          description: A build by BuildKit. Of the other fields, only force may stand beside it
          required: [content, contextHash]
          properties:
            content: { type: string, description: "The Dockerfile, in base64" }
            ignore: { type: string, description: "What takes the place of the context's .dockerignore, in base64" }
            contextHash: { type: string, description: The hash under which a tar of the context has been uploaded }
            args: *pairs
            target: *text
            pull: *flag
            logins: *logins
            init: { enum: [none, entrypoint, systemd] }
        fromImage: *text
        fromTemplate: *text
        fromImageRegistry: { properties: { type: { enum: [registry, gcp] }, username: *text, password: *text, serviceAccountJson: *text } }
        steps:
          type: array
          items: { properties: { type: { enum: [RUN, COPY, ENV, WORKDIR, USER] }, args: *texts, filesHash: *text, force: *flag } }
        startCmd: *text
        readyCmd: *text
        force: *flag
    BuildStatus:
      properties:
        templateID: *text
        buildID: *text
        status: { enum: [waiting, building, ready, error] }
        logs: { type: array, maxItems: 0 }
        logEntries: { type: array, items: { properties: { timestamp: *time, level: *text, message: *text, step: *text } } }
        reason: { properties: { message: *text, step: *text } }
    BuildSizes:
      properties: { buildID: *text, cpuCount: *number, memoryMB: *number, diskSizeMB: *number, envdVersion: *text, maxCpuCount: *number, maxMemoryMB: *number }
    Build:
      allOf: [{ $ref: "#/components/schemas/BuildSizes" }]
      properties: { status: *text, tags: *texts, createdAt: *time, updatedAt: *time, finishedAt: *time }
    Template:
      allOf: [{ $ref: "#/components/schemas/BuildSizes" }]
      properties:
        templateID: *text
        names: *texts
        aliases: *texts
        public: *flag
        isDefault: *flag
        buildStatus: *text
        buildCount: *number
        defaultBuild: { $ref: "#/components/schemas/Build" }
        spawnCount: *number
        lastSpawnedAt: *maybeTime
        createdAt: *time
        updatedAt: *time
        createdBy: { type: "null" }
