# docker compose -f packaging/docker/compose.yaml up -d
# eval "$(docker compose -f packaging/docker/compose.yaml exec -T agentenv agentenv env)"
name: agentenv
services:
  agentenv:
    build: { context: ../.., dockerfile: packaging/docker/Dockerfile }
    # It mounts FUSE, makes namespaces, sets nftables rules, and uses /dev/kvm if the host has it.
    privileged: true
    # On any other network the name server is on loopback, where guests cannot reach it.
    network_mode: bridge
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["data:/var/lib/agentenv"]
    tmpfs: [/run]
    ulimits: { nofile: 1048576 }
    restart: unless-stopped
    # A stop pauses every running sandbox.
    stop_grace_period: 10m
volumes:
  data:
