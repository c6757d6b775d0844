#!/bin/sh
# From elsewhere, so that the module is found only through the Dockerfile's PYTHONPATH.
cd / || exit
if python3 - <<'CHECKS'; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
from intervals import merge

assert merge([]) == []
assert merge([(1, 2), (2, 3)]) == [(1, 3)]
assert merge([(5, 6), (1, 2)]) == [(1, 2), (5, 6)]
assert merge([(1, 9), (2, 3)]) == [(1, 9)]
CHECKS
