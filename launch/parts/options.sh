# shellcheck shell=bash
# What launch/mpirun and launch/cluster share in reading and writing command lines. Needs basics.sh.

refuse() {
  say "$@"
  exit 2
}

# take_value "$@": reads the option in front, as --name VALUE or --name=VALUE. Sets $value, and $taken to the
# number of words that it had.
# shellcheck disable=SC2034 # The caller reads both.
take_value() {
  if [[ $1 == *=* ]]; then
    value=${1#*=} taken=1
  else
    value=${2:-} taken=2
  fi
  [[ -n $value && $value != --* ]] || refuse "${1%%=*} needs a value"
}

# require_count WHAT VALUE MOST
require_count() {
  { [[ $2 =~ ^[1-9][0-9]{0,8}$ ]] && (($2 <= $3)); } || refuse "$1 must be a whole number from 1 to $3, not '$2'"
}

# quote_words WORD...: sets $quoted to a line that any POSIX shell reads as exactly these words.
quote_words() {
  local word LC_ALL=C
  quoted=
  for word; do
    [[ $word =~ ^[A-Za-z0-9_./:,@%+-][A-Za-z0-9_./:,@%+=-]*$ ]] || word=\'${word//\'/\'\\\'\'}\'
    quoted+=${quoted:+ }$word
  done
}
