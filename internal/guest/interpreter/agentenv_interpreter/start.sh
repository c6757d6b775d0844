#!/bin/sh
# Runs the server, and again if it is killed. One that fails at once ends this too, and with it a build.
# Python looks for the user's packages only in a folder that was there when it started.
mkdir -p "$(/usr/bin/python3 -m site --user-site)"
cd "$(dirname "$0")/.." || exit
while :; do
  /usr/bin/python3 -m agentenv_interpreter.server
  status=$?
  [ "$status" -gt 128 ] || exit "$status"
done
