#!/bin/sh
# An MCP server that needs only BusyBox. Its tool count says how often it has been called, and what the server was given.
calls=0
while read -r line; do
  id=$(echo "$line" | sed -n 's/^{"jsonrpc":"2.0","id":\([0-9]*\).*/\1/p')
  case $line in
    *'"initialize"'*) result='{"protocolVersion":"2025-06-18","capabilities":{"tools":{}},"serverInfo":{"name":"count","version":"1"}}' ;;
    *'"tools/list"'*) result='{"tools":[{"name":"count","inputSchema":{"type":"object"}}]}' ;;
    *'"tools/call"'*)
      calls=$((calls + 1))
      echo "called with the key $API_KEY" >&2
      result="{\"content\":[{\"type\":\"text\",\"text\":\"$calls $API_KEY $(cat "$1")\"}]}"
      ;;
    *) continue ;;
  esac
  printf '{"jsonrpc":"2.0","id":%s,"result":%s}\n' "$id" "$result"
done
