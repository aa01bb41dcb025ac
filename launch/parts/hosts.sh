# shellcheck shell=bash
# The hosts of launch/cluster: namespaces with a shaped link each, around a bridge. Needs basics.sh.

state=/dev/shm/cluster

cannot_make_hosts() {
  printf 'cluster: cannot make the hosts: %s\n' "$*" >&2
  exit 125
}

# Runs one step of the set-up. Most users do not have ip and tc on their PATH.
must() {
  local output
  output=$(PATH=$PATH:/usr/sbin:/sbin "$@" 2>&1) || cannot_make_hosts "$*: $output"
}

# Sets $cores to those that this process may run on.
list_cores() {
  local range ranges core
  IFS=, read -ra ranges < <(sed -n 's/^Cpus_allowed_list:\s*//p' /proc/self/status)
  cores=()
  for range in "${ranges[@]}"; do
    for ((core = ${range%-*}; core <= ${range#*-}; ++core)); do cores+=("$core"); done
  done
}

# cores_of HOST HOSTS: an equal share of $cores. Hosts that outnumber the cores take one each, in turn.
cores_of() {
  local IFS=, share=$((${#cores[@]} / $2))
  ((share > 0)) || share=1
  echo "${cores[*]:$1 * share % ${#cores[@]}:share}"
}

# make_hosts HOSTS BITS_PER_SECOND, in new mount and network namespaces. The latter becomes the switch.
make_hosts() {
  local count=$1 i peer folder mac=02:00:00:00:00:%02x
  # What an idle link lets through at once: 250 us of traffic, and at least two frames.
  local burst=$(($2 / 8 / 4000))
  ((burst >= 18432)) || burst=18432
  # The queue holds all that TCP can have in flight, so nothing is dropped and sent again.
  local shape="root tbf rate ${2}bit burst $burst limit 1024mb"
  # The shaper would have to cut up a batch of frames that is larger than its burst.
  local link="mtu 9000 gso_max_size $((burst < 131072 ? burst / 2 + 1024 : 65536))"
  # An idle link stays silent.
  local ipv6=/proc/sys/net/ipv6/conf/default/disable_ipv6
  local without_ipv6="[ ! -w $ipv6 ] || echo 1 >$ipv6"

  must sh -c "$without_ipv6"
  must mount -t tmpfs -o mode=1777 tmpfs /dev/shm
  must mkdir -p "$state"/{ranks,tmp}
  must ln -s "${root:?}/launch/parts/cluster-enter" "$state/enter" # Open MPI splits its agent's path at spaces.
  must ip link add switch mtu 9000 up type bridge mcast_snooping 0
  echo "127.0.0.1 localhost" >"$state/etc-hosts"
  list_cores

  for ((i = 0; i < count; ++i)); do
    folder=$state/host$i
    must mkdir -p "$folder/sys"
    must touch "$folder"/{net,uts}
    must unshare "--net=$folder/net" "--uts=$folder/uts" \
      sh -ec "$without_ipv6; hostname host$i; mount -t sysfs sysfs $folder/sys"
    must ip -batch - <<END
link add host$i $link type veth peer name eth0 $link netns $folder/net
link set host$i master switch up
END
    # The kernel's table of learnt neighbours is shared by all namespaces, and too small for many hosts.
    # Reno is in every kernel and fills a link that drops nothing, where BBR falls short by up to a quarter.
    # shellcheck disable=SC2059 # $mac is a format.
    must nsenter "--net=$folder/net" ip -batch - <<END
link set lo up
link set eth0 address $(printf "$mac" $((i + 1)))
address add 10.0.0.$((i + 1))/24 dev eth0 noprefixroute
link set eth0 up
route add 10.0.0.0/24 dev eth0 congctl reno
$(for ((peer = 1; peer <= count; ++peer)); do printf "neighbour add 10.0.0.$peer dev eth0 lladdr $mac\n" $peer; done)
END
    must tc -batch - <<<"qdisc add dev host$i $shape"
    must nsenter "--net=$folder/net" tc -batch - <<<"qdisc add dev eth0 $shape"
    cores_of "$i" "$count" >"$folder/cores"
    echo "10.0.0.$((i + 1)) host$i" >>"$state/etc-hosts"
    echo "host$i" >>"$state/hostfile"
  done
  must mount --bind "$state/etc-hosts" /etc/hosts
}

# deal_gpus HOSTS RANKS_PER_HOST: gives each host a GPU for each of its ranks, and starts over when none is left.
deal_gpus() {
  local gpus=() share host i
  if [[ -v CUDA_VISIBLE_DEVICES ]]; then
    IFS=, read -ra gpus <<<"$CUDA_VISIBLE_DEVICES"
  elif has_command nvidia-smi; then
    mapfile -t gpus < <(timeout 60 nvidia-smi --query-gpu=index --format=csv,noheader | grep -x '[0-9]\+')
  fi
  ((${#gpus[@]} > 1)) || return 0
  for ((host = 0; host < $1; ++host)); do
    share=
    for ((i = 0; i < $2 && i < ${#gpus[@]}; ++i)); do share+=${share:+,}${gpus[(host * $2 + i) % ${#gpus[@]}]}; done
    echo "$share" >"$state/host$host/gpus"
  done
}
