#!/bin/bash
# Runs as root in a builder. Usage: DIR prepare | DIR build OPTION... | DIR tidy KEEP_BYTES
set -euo pipefail
dir=$1
action=$2
shift 2

api() { curl --silent --show-error --output /dev/null --unix-socket /run/docker.sock --request "$1" "http://docker$2"; }

case $action in
  prepare)
    # With containerd's image store, each layer is a file that the host can fetch on its own.
    mkdir -p /etc/docker
    echo '{"features": {"containerd-snapshotter": true}}' >/etc/docker/daemon.json
    systemctl restart docker
    ;;
  build)
    # BuildKit skips a file whose size and time it has seen in a folder of the same name, so each context gets a new name.
    context=$dir/${dir##*/}
    mkdir "$context"
    tar --extract --same-permissions --numeric-owner --warning=no-timestamp --file "$dir/context.tar" --directory "$context"
    rm "$dir/context.tar"
    cd "$context"
    EXPERIMENTAL_BUILDKIT_SOURCE_POLICY=$dir/policy.json BUILDX_GIT_INFO=false /usr/libexec/docker/cli-plugins/docker-buildx build \
      --progress=plain --provenance=false --file "$context.file/Dockerfile" --metadata-file "$dir/result.json" \
      --output type=image,name=result,compression=uncompressed,oci-mediatypes=true,unpack=false "$@" .
    ;;
  tidy)
    rm -rf "${dir%/*}"
    api DELETE /images/result
    api POST "/build/prune?all=true&keep-storage=$1"
    ;;
esac
