# shellcheck shell=bash
# How a script that traps signals waits for its children.

# wait_for PID: sets $status to the child's. Each trap that returns must set $interrupted to true.
# A blocked `wait` forgets any child that ends just as a trapped signal comes. It then hangs, or gives a wrong
# status. So it is called only once the child has ended. The pauses grow, so that a long job pays little for them.
# shellcheck disable=SC2034 # The scripts read it.
wait_for() {
  local milliseconds
  trap : URG
  for ((milliseconds = 5; ; milliseconds += milliseconds < 200)); do
    kill -URG $$ # After a SIGINT in a pause, bash runs no other trap that is due until a further signal comes.
    kill -0 "$1" || break
    sleep "${milliseconds}e-3" || true # A signal to the whole job ends this too.
  done
  interrupted=true
  while $interrupted; do
    interrupted=false status=0
    wait "$1" || status=$?
  done
} 2>/dev/null
