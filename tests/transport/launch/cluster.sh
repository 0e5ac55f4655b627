#!/bin/sh
# Runs a command beside a throw-away Slurm cluster of two nodes: cluster.sh FOLDER COMMAND...
# All of it lives in namespaces of its own: its one network is loopback, and it ends with the command.
set -eu
if [ $$ != 1 ]; then
    exec unshare --net --uts --pid --mount-proc --kill-child sh "$0" "$@"
fi
folder=$1
shift
hostname head
ip link set lo up
ip address add 127.0.0.2/8 dev lo # With 127.0.0.1 alone, Slurm's getaddrinfo finds nothing.
printf '127.0.0.1 localhost head\n127.0.0.2 node1\n127.0.0.3 node2\n' > "$folder/hosts"
mount --bind "$folder/hosts" /etc/hosts

export SLURM_CONF="$folder/slurm.conf"
cat > "$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=head
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
GresTypes=gpu
StateSaveLocation=$folder
SlurmdSpoolDir=$folder/%n
SlurmctldPidFile=$folder/head.pid
SlurmdPidFile=$folder/%n.pid
SlurmctldLogFile=$folder/head.log
SlurmdLogFile=$folder/%n.log
NodeName=node1 NodeAddr=127.0.0.2 Port=7001 CPUs=4 Gres=gpu:2
NodeName=node2 NodeAddr=127.0.0.3 Port=7002 CPUs=4 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
END
# Slurm takes any device file for a GPU.
echo "Name=gpu File=/dev/zero,/dev/full" > "$folder/gres.conf"
slurmctld
for node in node1 node2; do
    mkdir "$folder/$node"
    unshare --uts sh -c "hostname $node && slurmd -N $node"
done
tries=0
until [ "$(sinfo --noheader --states=idle --format=%D)" = 2 ]; do
    [ $((tries += 1)) -lt 100 ] || { tail "$folder"/*.log >&2; exit 1; }
    sleep 0.2
done
"$@"
