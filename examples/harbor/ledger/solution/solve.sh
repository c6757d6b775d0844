#!/bin/sh
wget -qO- --post-data "$(awk '{ total += $1 } END { print total }' /app/invoice.txt)" http://ledger/cgi-bin/entries
