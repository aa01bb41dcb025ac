# shellcheck shell=bash
# How a script that traps SIGINT waits for its children. It must not poll, since bash can spin forever on a
# SIGINT that comes as a foreground command starts.

unknown_status=255

# wait_for PID: sets $status to the child's. Each trap that returns must set $interrupted to true.
# Bash forgets a child that ends just as a trapped signal comes. It lists it as running, and would wait forever.
# shellcheck disable=SC2034 # The scripts read it.
wait_for() {
  local interrupted=true
  trap : URG
  while $interrupted; do
    kill -URG $$ # After the trap of SIGINT, bash may run no other that is due until a further signal comes.
    interrupted=false status=0
    if ! kill -0 "$1" && [[ $'\n'$(jobs -pr)$'\n' == *$'\n'$1$'\n'* ]]; then
      status=$unknown_status
    else
      wait "$1" || status=$?
    fi
  done
} 2>/dev/null
