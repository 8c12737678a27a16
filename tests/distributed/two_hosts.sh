#!/bin/bash
# Run launches.py with its ranks on two hosts, which are network namespaces joined by a veth pair.
# They have no other network, and are removed at the end. It needs Linux, root and iproute2.
#
#   two_hosts.sh PYTHON [pytest's options]
#
# For Open MPI in place of the MPICH beside PYTHON, set OPEN_MPI to the folder it is installed in.
set -eu
python=$1 && shift
prefix=xpgrad-$$ hosts=(192.0.2.1 192.0.2.2) scratch=$(mktemp -d)

clean_up() {
    for host in "${hosts[@]}"; do
        ip netns pids "$prefix-$host" | xargs -r kill -9 || true
        ip netns delete "$prefix-$host" || true
    done
    rm -r "$scratch"
}
trap clean_up EXIT

for host in "${hosts[@]}"; do ip netns add "$prefix-$host"; done
ip -n "$prefix-${hosts[0]}" link add eth0 type veth peer name eth0 netns "$prefix-${hosts[1]}"
for host in "${hosts[@]}"; do
    ip -n "$prefix-$host" address add "$host/24" dev eth0
    for device in lo eth0; do ip -n "$prefix-$host" link set $device up; done
done

# In place of ssh. Each host gets a name of its own, or MPI would go by way of shared memory.
cat >"$scratch/ssh" <<END
#!/bin/bash
while [[ \$1 == -* ]]; do shift; done
exec ip netns exec "$prefix-\$1" unshare --uts bash -c "hostname \$1; \${*:2}"
END
chmod +x "$scratch/ssh"

if [[ -v OPEN_MPI ]]; then
    export MPI4PY_LIBMPI=$OPEN_MPI/lib/libmpi.so
    export XPGRAD_MPIEXEC="$OPEN_MPI/bin/mpiexec --allow-run-as-root --mca plm_rsh_agent $scratch/ssh
        --mca mpi_yield_when_idle 1 --host ${hosts[0]}:2,${hosts[1]}:2 --map-by node --bind-to none"
else
    export XPGRAD_MPIEXEC="$(dirname "$python")/mpiexec -launcher ssh -launcher-exec $scratch/ssh
        -iface eth0 -hosts ${hosts[0]},${hosts[1]}"
fi
"$scratch/ssh" "${hosts[0]}" "$(printf '%q ' "$python" -m pytest -q "$(dirname "$0")/launches.py" "$@")"

sent=$(ip netns exec "$prefix-${hosts[1]}" cat /sys/class/net/eth0/statistics/tx_bytes)
echo "The second host has sent $((sent / 1000)) kB over its network."
