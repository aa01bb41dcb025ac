#!/usr/bin/env bash
# Usage: slurm_node.sh SCRIPT
# Runs on each of three hosts of launch/cluster. host1 and host2 become Slurm nodes, and host0 their
# controller, where SCRIPT runs once they are ready. All state is in the working folder or the hosts' /dev/shm.
set -euo pipefail
if [[ -n ${RANK:-} ]]; then
  exec env -i "PATH=$PATH:/usr/sbin" "SLURM_CONF=$PWD/slurm.conf" TMPDIR=/dev/shm "$0" "$@"
fi

disk=/dev/shm/disk # Each host has its own.
mkdir -p $disk state
mount -t tmpfs -o mode=755 tmpfs $disk

start_munge() {
  munged --force --key-file "$PWD/key" --socket $disk/munge --pid-file $disk/munge.pid \
    --seed-file $disk/munge.seed --log-file "$PWD/munged-$(hostname).log"
}

if [[ $(hostname) != host0 ]]; then
  until [[ -e configured ]]; do sleep 0.1; done
  start_munge
  slurmd
  exit
fi

mungekey --keyfile key
start_munge
cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=host0
SlurmUser=root
AuthInfo=socket=$disk/munge,cred_expire=5
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$disk/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd-%n.pid
SlurmctldLogFile=$PWD/slurmctld.log
SlurmdLogFile=$PWD/slurmd-%n.log
TmpFS=$disk
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
NodeName=host[1-2] CPUs=2 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
END
# Slurm takes any device files for GPUs.
printf 'Name=gpu File=%s Flags=nvidia_gpu_env\n' /dev/zero /dev/full >gres.conf
slurmctld
touch configured
until [[ $(sinfo --noheader --states idle --format %D) == 2 ]]; do sleep 0.2; done
bash -euo pipefail -c "$1"
