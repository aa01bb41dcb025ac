# shellcheck shell=bash
# What every script needs, the installed launchers too. $root is the folder that holds launch/.

# shellcheck disable=SC2034 # The scripts read it.
root=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

die() {
  say "$@"
  exit 1
}

# Given --help, prints the comment at the top of the running script, and exits.
offer_help() {
  [[ ${1:-} == --help || ${1:-} == -h ]] || return 0
  sed -n '2,/^[^#]/s/^# \?//p' "$0"
  exit 0
}

has_command() { command -v "$1" >/dev/null; }

# Prints the Debian packages that launch/cluster needs and this machine lacks.
missing_cluster_packages() {
  has_command mpirun || echo openmpi-bin
  has_command unshare || echo util-linux
  has_command mount || echo mount
  PATH=$PATH:/usr/sbin:/sbin has_command tc || echo iproute2
}
