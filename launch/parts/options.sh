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

# read_rate RATE: sets $bits_per_second. `gradwire plan` reads the same forms.
read_rate() {
  local LC_ALL=C form='^([0-9]{1,15}\.?[0-9]*|\.[0-9]+)(e([+-]?)([0-9]{1,2}))? ?([kmgt]?)(b|bits?|be)?(ps|/s)?$'
  local advice="--rate takes a number and a unit, such as 100mbit, 2.5G or 1e9, not '$1'"
  local -A zeros=([none]=0 [k]=3 [m]=6 [g]=9 [t]=12)
  [[ ! $1 =~ B([pP][sS]|/[sS])?$ && ${1,,} != *byte* ]] ||
    refuse "--rate is in bits a second, and '$1' reads as bytes; write it like 10gbit"
  [[ ${1,,} =~ $form ]] || refuse "$advice"
  local parts=("${BASH_REMATCH[@]}")
  printf -v bits_per_second %.0f "${parts[1]}e$((${parts[3]}10#0${parts[4]} + zeros[${parts[5]:-none}]))"
  # The shell's arithmetic would wrap around. A small number alone has most likely lost its unit.
  ((${#bits_per_second} <= 18)) || refuse "$advice"
  [[ -n ${parts[5]}${parts[6]} ]] || ((bits_per_second >= 10 ** 6)) || refuse "$advice"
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
