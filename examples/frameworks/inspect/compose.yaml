services:
  default:
    image: bash:5
    command: sleep infinity
    init: true
    working_dir: /tmp
    depends_on: [web]
    healthcheck:
      test: wget -qO- web/index.html
      start_period: 2m
  web:
    image: busybox:stable
    command: sh -c "echo hello >/tmp/index.html && exec httpd -f -h /tmp"
    init: true

# Inspect's template for several services has Docker, but counts on systemd to start it.
x-e2b:
  metadata:
    agentenv.init: entrypoint
    agentenv.cmd: '["sudo", "sh", "-c", "containerd & exec dockerd --containerd /run/containerd/containerd.sock"]'
