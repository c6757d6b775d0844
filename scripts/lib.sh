# shellcheck shell=bash
# What the scripts share. Source it; it sets repo, tools and PATH.

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
tools=$repo/.tools
export PATH=$tools/bin:$tools/go/bin:$tools/node/bin:$PATH:/usr/sbin:/sbin
export AGENTENV_CACHE=${AGENTENV_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/agentenv}
# The tests use a slim base, which is much quicker to make and to copy. scripts/with-server changes these for a full one.
slim=true guest_files=$AGENTENV_CACHE/files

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

# drop_if_redefined SOURCE COPY PATTERN deletes the systems that match, if internal/setup/SOURCE differs from its copy in the cache.
drop_if_redefined() {
  local definition=$repo/internal/setup/$1
  if [[ -f $definition ]] && ! cmp -s "$definition" "$AGENTENV_CACHE/$2"; then
    # shellcheck disable=SC2086
    rm -f "$AGENTENV_CACHE"/{files,full}/$3
    cp "$definition" "$AGENTENV_CACHE/$2"
  fi
}

# download_guest_files [FLAG...] fetches what agentenv setup needs into $guest_files, once for each definition of the systems.
# shellcheck disable=SC2120
download_guest_files() {
  drop_if_redefined systems.go systems '*.tar'
  drop_if_redefined gateway.go gateway-system mcp-gateway.tar
  drop_if_redefined desktop.go desktop-system desktop.tar
  agentenv setup "$@" "--slim=$slim" --download "$guest_files" 2>&1 | sed -u '/\.\.\.$/d; /done in 0.0 s$/d' >&2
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

# The rest makes and boots the lab host, in the folder that the caller names in $work.

# make_system SUITE DIR. The package's dependencies are in it, since apt will have no network.
# shellcheck disable=SC2154
make_system() {
  echo "Building the lab host's system, $1" >&2
  cat >"$work/lab.service" <<'UNIT'
[Unit]
After=multi-user.target
Wants=dbus.service modprobe@kvm_amd.service
SuccessAction=poweroff
FailureAction=poweroff

[Service]
Type=idle
ExecStart=bash /payload/run
StandardInput=tty
TTYPath=/dev/console
UNIT
  # shellcheck disable=SC2016
  mmdebstrap --quiet --variant=apt \
    --include=systemd-sysv,dbus,udev,initramfs-tools,zstd,iproute2,nftables,procps,python3,man-db,needrestart,qemu-system-x86 \
    --include=ca-certificates,debian-archive-keyring,e2fsprogs,kmod,mmdebstrap,passwd,curl,docker-registry \
    --customize-hook="upload $AGENTENV_CACHE/files/kernel.deb /kernel.deb" \
    --customize-hook='chroot "$1" dpkg -i /kernel.deb >/dev/null 2>&1 && rm "$1/kernel.deb"' \
    --customize-hook="upload $work/lab.service /etc/systemd/system/lab.service" \
    --customize-hook='chroot "$1" systemctl --quiet add-wants graphical.target lab.service' \
    --customize-hook='chroot "$1" systemctl --quiet mask getty.target docker-registry.service apt-daily.timer apt-daily-upgrade.timer man-db.timer' \
    --customize-hook='rm -f "$1/var/lib/man-db/auto-update"' \
    "$1" "$work/system"
  rm -rf "${2%-*}"-*
  mv "$work/system" "$2"
}

prepare_system() {
  # shellcheck disable=SC2119
  download_guest_files
  [[ -d $2 ]] || make_system "$@"
}

# fill_payload DIR PYTHON_VERSION COMMAND...
fill_payload() {
  local command=("${@:3}")
  mkdir -p "$1"/{cache,e2e}
  cp -a "$repo"/{scripts,bin,examples,packaging,pyproject.toml} "$1"
  cp -a "$repo"/e2e/*.py "$repo"/e2e/{guest,host} "$1/e2e"
  cp -a "$AGENTENV_CACHE/files" "$1/cache"
  "$tools/venv/bin/pip" install --quiet --disable-pip-version-check --root-user-action ignore --target "$1/python" --python-version "$2" \
    --only-binary :all: --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 -r "$repo/e2e/requirements.txt"
  cat >"$1/run" <<RUN
cd /payload
export HOME=/root WITH_SERVER_SLIM=1 AGENTENV_CACHE=/payload/cache WITH_SERVER_BIN=/payload/bin PYTHONPATH=/payload/python:/payload/e2e PY_COLORS=0
[[ ! -e firecracker ]] || export FIRECRACKER_BIN=/payload/firecracker TEST_PATIENCE=10
export WITH_SERVER_SETTINGS='sandbox.guest_timeout_seconds = 200
sandbox.idle_slots = 2'
${command[*]@Q}
echo "lab host: exit status \$?"
RUN
}

# new_lab_host DEBIAN_VERSION COMMAND... makes $work/root a system that runs COMMAND at each boot, and then powers off.
new_lab_host() {
  local suite=bookworm python=3.11 system
  (($1 == 12)) || suite=trixie python=3.13
  system=$AGENTENV_CACHE/lab-$suite-$(declare -f make_system | fingerprint)
  in_cache prepare_system "$suite" "$system"
  rm -rf "$work/root" "$work/disk"
  cp -a "$system" "$work/root"
  fill_payload "$work/root/payload" "$python" "${@:2}"
}

boot_container() {
  SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1 systemd-nspawn --quiet --boot --register=no --keep-unit --private-network --console=interactive \
    --bind=/dev/fuse --machine="${work##*.}" --directory="$work/root" -- "$@"
}
