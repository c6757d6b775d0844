# From the repository's root: docker build -f packaging/docker/Dockerfile -t agentenv .
FROM golang:1.26 AS build
COPY --from=node:22-slim /usr/local /usr/local
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN make build

FROM debian:12-slim
COPY packaging/docker/packages /tmp/packages
RUN apt-get update \
 && xargs -a /tmp/packages apt-get install --yes --no-install-recommends \
 && rm -rf /tmp/packages /var/lib/apt/lists/*
COPY --from=build /src/bin/agentenv /src/bin/agentenv-guest /src/packaging/docker/entrypoint /usr/local/bin/
VOLUME /var/lib/agentenv
EXPOSE 8000
ENTRYPOINT ["/usr/local/bin/entrypoint"]
