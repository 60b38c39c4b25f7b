#!/bin/bash
# Run a command beside a real single-node Slurm:  sudo scripts/with_slurm.sh COMMAND...
#
# Needs root and Debian's slurm-wlm. Slurm's daemons and srun listen on every interface, so all of
# it runs in a network namespace that has loopback alone. A process namespace ends the daemons
# with the command, however that ends. Nothing under /etc is read or changed.
set -euo pipefail
export PATH="$PATH:/usr/sbin:/sbin"

if [ "${1:-}" != --inside ]; then
    [ $# -gt 0 ] || { echo "Usage: $0 COMMAND..." >&2; exit 2; }
    state=$(mktemp -d)
    # unshare ignores every gentler signal, and takes the namespace down with it.
    trap 'kill -KILL $(jobs -p) 2>/dev/null || true; rm -rf "$state"' EXIT
    trap 'exit 130' INT TERM
    unshare --net --uts --pid --fork --kill-child --mount-proc "$0" --inside "$state" "$@" <&0 &
    wait $!
    exit
fi
state=$2
shift 2

hostname localhost
ip link set lo up
# Slurm resolves names with AI_ADDRCONFIG, for which 127.0.0.1 does not count as having IPv4.
ip address add 127.0.0.2/8 dev lo

export SLURM_CONF=$state/slurm.conf
cat > "$SLURM_CONF" <<CONF
ClusterName=invfold
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge.socket
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=${SLURM_NODE_CPUS:-2}
PartitionName=main Nodes=localhost Default=YES State=UP
CONF

chmod 755 "$state"
mungekey --create --keyfile="$state/munge.key"
munged --key-file="$state/munge.key" --socket="$state/munge.socket" --pid-file="$state/munge.pid" \
    --log-file="$state/munge.log" --seed-file="$state/munge.seed"
slurmctld
slurmd

while [ $SECONDS -lt 30 ]; do
    if [ "$(timeout 2 sinfo --noheader --format=%t 2>/dev/null)" = idle ]; then
        "$@"
        exit
    fi
    sleep 0.2
done
echo "Slurm did not start:" >&2
tail -n 20 "$state"/*.log >&2
exit 1
