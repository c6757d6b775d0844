# shellcheck shell=sh disable=SC2016
# Just enough of ss, pgrep and curl for the SDKs' ready helpers, each of which puts its subject last.
read -r agentenv_release </proc/sys/kernel/osrelease
agentenv_box() { "/lib/modules/$agentenv_release/busybox" "$@"; }
command -v grep >/dev/null || grep() { agentenv_box grep "$@"; }
command -v ss >/dev/null || ss() {
  for last; do :; done
  case $last in :*) ;; *) last=':[0-9]*' ;; esac
  agentenv_box netstat -ltun 2>/dev/null | grep -- "$last "
}
command -v pgrep >/dev/null || pgrep() { agentenv_box grep -lE -- "$1" /proc/[0-9]*/comm 2>/dev/null | grep .; }
command -v curl >/dev/null || curl() {
  for last; do :; done
  agentenv_box wget -S -O /dev/null "$last" 2>&1 | agentenv_box awk '$1 ~ /^HTTP/ { print $2; exit }'
}
