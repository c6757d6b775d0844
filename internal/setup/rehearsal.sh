#!/bin/bash
# Runs Xfce once and ends it. Sandboxes then skip the work of a first run, and share its files in the template's memory.
set -e
# mmdebstrap deletes this. Without it, the applications that the SDKs launch cannot find the session's bus.
[[ -s /var/lib/dbus/machine-id ]] || sudo dbus-uuidgen --ensure
export DISPLAY=:99
Xvfb "$DISPLAY" -screen 0 1024x768x24 -noreset -nolisten unix &
server=$!
trap 'kill "$server" 2>/dev/null || true' EXIT
until xdpyinfo >/dev/null 2>&1; do
  kill -0 "$server"
  sleep 1
done
startxfce4 &
session=$!
for part in xfce4-panel xfdesktop; do
  until xdotool search --onlyvisible --class "$part"; do
    kill -0 "$session"
    sleep 2
  done
done
# The panel shows itself before it has set up its launchers, so wait until it uses no more CPU.
panel=$(pgrep -n -x xfce4-panel)
until used=$(cut -d' ' -f14,15 "/proc/$panel/stat") && [[ $used == "${before-}" ]]; do
  kill -0 "$panel"
  before=$used
  sleep 4
done
# All but the SSH agent end with the X server, and xfconfd then writes the settings.
pkill -n -x ssh-agent || true
kill "$server"
wait
while pgrep -x 'xfconfd|xfce4-panel'; do sleep 1; done
# Each sandbox has its own screen size, and its own cookies.
rm -f ~/.config/xfce4/xfconf/xfce-perchannel-xml/displays.xml ~/.ICEauthority ~/.dbus/session-bus/* /tmp/.xfsm-ICE-*
