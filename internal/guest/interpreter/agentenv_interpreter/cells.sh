# shellcheck shell=bash
# Runs cells for child_kernel.py. They are sourced, so that their state stays and an interrupt can return from them.
trap 'return 130 2>/dev/null' INT
shopt -s expand_aliases
while IFS= read -r agentenv_cell <&3; do
  # shellcheck source=/dev/null
  source "$agentenv_cell" 3<&- 4>&-
  agentenv_status=$?
  if ((agentenv_status)); then
    printf '{"error": ["ExitStatus", "%d", "exit status %d"]}\n' "$agentenv_status" "$agentenv_status" >&4
  else
    printf '{}\n' >&4
  fi
done
