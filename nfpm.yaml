# make deb runs this on the tree that scripts/stage lays out in dist/root.
name: agentenv
arch: amd64
version: ${VERSION}
version_schema: none
section: admin
priority: optional
maintainer: The agentenv authors <agentenv@example.invalid>
license: Apache-2.0
description: |
  microVM sandboxes for AI agents that pause, resume and fork
  Each sandbox is a Firecracker microVM with its own kernel, started from an
  OCI image. Unmodified E2B SDKs drive it.
# Only names that Ubuntu 24.04, Debian 12 and Debian 13 all have.
depends:
  - ca-certificates
  - dbus
  - debian-archive-keyring
  - e2fsprogs
  - kmod
  - mmdebstrap
  - passwd
  - systemd (>= 252)
recommends:
  - qemu-system-x86
contents:
  - { src: dist/root/usr, dst: /usr, type: tree }
  - { src: dist/root/etc/agentenv/config.toml, dst: /etc/agentenv/config.toml, type: config|noreplace }
  - { src: dist/root/etc/needrestart/conf.d/agentenv.conf, dst: /etc/needrestart/conf.d/agentenv.conf, type: config|noreplace }
  - { src: packaging/lintian-overrides, dst: /usr/share/lintian/overrides/agentenv, file_info: { mode: 0644 } }
scripts:
  postinstall: packaging/maintainer/postinst
  preremove: packaging/maintainer/prerm
  postremove: packaging/maintainer/postrm
deb:
  compression: gzip
