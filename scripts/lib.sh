# shellcheck shell=bash
# What the scripts share. Source it; it sets repo, tools and PATH.

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
tools=$repo/.tools
export PATH=$tools/bin:$tools/go/bin:$tools/node/bin:$PATH:/usr/sbin:/sbin
export AGENTENV_CACHE=${AGENTENV_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/agentenv}

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

# as_root COMMAND... keeps the environment, in which the tools and the cache are named.
as_root() {
  if ((EUID == 0)); then "$@"; else sudo --preserve-env env "PATH=$PATH" "$@"; fi
}

# apt_install ARGUMENT... waits for any other apt, such as the upgrades that a new host starts by itself.
apt_install() {
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends -o DPkg::Lock::Timeout=900 "$@"
}

# fingerprint prints a short hash of its input.
fingerprint() {
  cksum | cut -d' ' -f1
}

# in_cache COMMAND... runs while no other script changes the cache.
in_cache() {
  mkdir -p "$AGENTENV_CACHE"
  local lock
  exec {lock}>"$AGENTENV_CACHE/lock"
  flock "$lock"
  "$@" {lock}>&-
  exec {lock}>&-
}

# download_guest_files [FLAG] fetches what agentenv setup needs into the cache, once.
# shellcheck disable=SC2120
download_guest_files() {
  agentenv setup "$@" --download "$AGENTENV_CACHE/files" 2>&1 | sed -u '/\.\.\.$/d; /done in 0.0 s$/d' >&2
}

# write_settings FILE gives a test server FIRECRACKER_BIN, if that is set, and the lines on standard input.
write_settings() {
  {
    cat
    if [[ -n ${FIRECRACKER_BIN-} ]]; then
      [[ -x $FIRECRACKER_BIN ]] || die "FIRECRACKER_BIN is not a program: $FIRECRACKER_BIN"
      echo "firecracker.binary = $(toml_string "$(realpath "$FIRECRACKER_BIN")")"
    fi
  } >"$1"
}

toml_string() {
  local text=${1//\\/\\\\}
  echo "\"${text//\"/\\\"}\""
}
