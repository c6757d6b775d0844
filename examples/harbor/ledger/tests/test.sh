#!/bin/sh
reward=0
[ "$(wget -qO- http://ledger/cgi-bin/entries)" != 42 ] || reward=1
echo "$reward" >/logs/verifier/reward.txt
