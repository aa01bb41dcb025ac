# shellcheck shell=bash
# Reads Open MPI's host files, and writes the one that launch/mpirun hands on. Needs basics.sh and options.sh.

most_slots=1024
host_names=() host_slots=()
host_logins=() # Such as " username=ann port=2222", or empty.

# strip_comments LINE: sets $code to the rest. $in_comment carries an open /* to the next line.
strip_comments() {
  local rest=$1 opening='(#|//|/\*)(.*)'
  code=
  while [[ -n $rest ]]; do
    if $in_comment; then
      [[ $rest == *'*/'* ]] || break
      rest=${rest#*'*/'} in_comment=false
    elif [[ $rest =~ $opening ]]; then
      code+="${rest%"${BASH_REMATCH[0]}"} " rest=${BASH_REMATCH[2]}
      [[ ${BASH_REMATCH[1]} == '/*' ]] || break
      in_comment=true
    else
      code+=$rest rest=
    fi
  done
}

# read_number KEY=VALUE LEAST MOST: sets $number. Open MPI reads 08 as eight.
read_number() {
  { [[ ${1#*=} =~ ^0*([0-9]{1,9})$ ]] && number=$((10#${BASH_REMATCH[1]})) && ((number >= $2 && number <= $3)); } ||
    refuse "$where: ${1%%=*} must be a whole number from $2 to $3, not '${1#*=}'"
}

# read_host_line CODE: sets $name and $excluded, and $slots, $user and $port, which may be empty.
read_host_line() {
  local code=$1 word words number most='' stray=false
  local expected="$where: expected NAME or NAME slots=K, not '$line'"
  local host='^(\^?)(([[:alnum:]_][[:alnum:]_-]*)@)?(\^?)([[:alnum:]_][[:alnum:]_.-]*|[[:xdigit:]]*:[[:xdigit:]:]*:[[:xdigit:]]+)$'
  while [[ $code == *[[:space:]]=* || $code == *=[[:space:]]* ]]; do
    code=${code//[[:space:]]=/=} code=${code//=[[:space:]]/=}
  done
  # A line of a rank file stands for one slot.
  [[ ! $code =~ ^[[:space:]]*rank[[:space:]]+[0-9]+=([^[:space:]]+) ]] || code=${BASH_REMATCH[1]}
  read -ra words <<<"${code//[[:space:]]/ }"
  [[ ${words[0]} != +[neE]* ]] || refuse "$where: ${words[0]} is a place in an allocation; give the host's name"
  [[ ${words[0]} =~ $host ]] || refuse "$expected"
  excluded=${BASH_REMATCH[1]}${BASH_REMATCH[4]} user=${BASH_REMATCH[3]} name=${BASH_REMATCH[5]} slots='' port=''
  for word in "${words[@]:1}"; do
    case $word in
      slots=* | cpu=* | count=*)
        [[ -z $slots ]] || refuse "$where: the slots are given twice"
        read_number "$word" 0 $most_slots && slots=$number
        ;;
      max[-_]slots=* | max[-_]cpu=* | max[-_]count=* | slots[-_]max=* | cpu[-_]max=* | count[-_]max=*)
        read_number "$word" 0 999999999 && most=$number
        ;;
      username=* | user[-_]name=*)
        user=${word#*=}
        [[ $user =~ ^[[:alnum:]_][[:alnum:]_-]*$ ]] || refuse "$where: Open MPI takes no user name like '$user'"
        ;;
      port=*) read_number "$word" 1 65535 && port=$number ;;
      *[![:alnum:]_-]*) refuse "$expected" ;;
      *) stray=true ;;
    esac
  done
  # Open MPI skips any other word. On a line without slots, as in "gpu-a 8", it most likely meant them.
  [[ -n $slots$most ]] || ! $stray || refuse "$expected"
  [[ -n $most ]] || return 0
  [[ -n $slots ]] || { read_number "max_slots=$most" 0 $most_slots && slots=$number; }
  ((slots <= most)) || refuse "$where: $name has $slots slots, but at most $most"
}

# read_hostfile FILE DEFAULT_SLOTS: fills the arrays above, in the order in which hosts first appear.
read_hostfile() {
  [[ -r $1 && ! -d $1 ]] || refuse "cannot read the host file '$1'"
  local LC_ALL=C text line code where key keys=() name excluded slots user port number count=0 in_comment=false
  local -A names=() first_lines=() given=() users=() ports=() left_out=()
  # It stops at a NUL, of which UTF-16 has many.
  ! IFS= read -rd '' text <"$1" || refuse "the host file '$1' is not plain text; save it as UTF-8"
  while IFS= read -r line; do
    where="$1, line $((++count))"
    line=${line#$'\xef\xbb\xbf'}
    strip_comments "$line"
    [[ $code == *[![:space:]]* ]] || continue
    read_host_line "$code"
    key=${name,,}
    if [[ -n $excluded ]]; then
      left_out[$key]=1
    elif [[ -z ${names[$key]:-} ]]; then
      keys+=("$key")
      names[$key]=$name first_lines[$key]=$count given[$key]=$slots
    else
      [[ -z $slots ]] || refuse "$where: $name is on line ${first_lines[$key]} too; give its slots once"
      slots=${given[$key]:-1}
      read_number "slots=$((slots + 1))" 1 $most_slots && given[$key]=$number
    fi
    [[ -z $user ]] || users[$key]=$user
    [[ -z $port ]] || ports[$key]=$port
  done < <(printf '%s\n' "$text" | sed 's/\r$//; s/\r/\n/g')
  ! $in_comment || refuse "the host file '$1' ends inside a /* comment"

  for key in "${keys[@]}"; do
    [[ -z ${left_out[$key]:-} && ${given[$key]} != 0 ]] || continue
    host_names+=("${names[$key]}") host_slots+=("${given[$key]:-$2}")
    host_logins+=("${users[$key]:+ username=${users[$key]}}${ports[$key]:+ port=${ports[$key]}}")
  done
  ((${#host_names[@]} > 0)) || refuse "the host file '$1' names no host that has a slot"
}

# rename_this_host [GETENT_OPTION...]: Open MPI 4 knows this host by the kernel's name alone, and its sequential
# mapper would not find an alias or an address of it.
rename_this_host() {
  local i own addresses address
  own=$(uname -n) addresses=" 127.0.0.1 127.0.1.1 ::1 $(hostname --all-ip-addresses || true) "
  for i in "${!host_names[@]}"; do
    address=${host_names[i],,}
    if [[ $address != "${own,,}" && $addresses != *" $address "* ]]; then
      address=$(getent "$@" ahosts "$address") || continue
      [[ $addresses == *" ${address%% *} "* ]] || continue
    fi
    host_names[i]=$own
  done
}

# Open MPI's sequential mapper gives rank i to line i, and takes nothing but a name there. So users and ports
# come on further lines, which only the code that starts the daemons heeds.
print_hostfile() {
  local i slot
  for i in "${!host_names[@]}"; do
    for ((slot = 0; slot < host_slots[i]; ++slot)); do echo "${host_names[i]}" || return; done
  done
  for i in "${!host_logins[@]}"; do
    [[ -z ${host_logins[i]} ]] || echo "${host_names[i]}${host_logins[i]}" || return
  done
}
