#!/usr/bin/env bash
# Records `hosts` on three hosts, each with a name, a network and a monotonic clock of its own. Request 200 is slow
# on leaf-b. Run it under `unshare --net --mount`, so that nothing of it is left.
set -euo pipefail
ids=$1
shift
mount -t tmpfs none /run

on() { # HOST SECONDS_AHEAD COMMAND...
    # shellcheck disable=SC2016
    ip netns exec "$1" unshare --uts --time --fork --monotonic "$2" bash -c 'hostname "$0" && exec "$@"' "$1" "${@:3}"
}

ip netns add front
network=0
for leaf in leaf-a leaf-b; do
    network=$((network + 1))
    ip netns add "$leaf"
    ip -n front link add "$leaf" up type veth peer name front netns "$leaf"
    ip -n front address add "10.0.$network.1/24" dev "$leaf"
    ip -n "$leaf" address add "10.0.$network.2/24" dev front
    ip -n "$leaf" link set front up
done

on leaf-a 2 slowcall record "$@" -o leaf-a.data -- hosts leaf 10.0.1.2 7000 -1 &
on leaf-b 1000 slowcall record "$@" -o leaf-b.data -- hosts leaf 10.0.2.2 7000 200 &
on front 7 slowcall record "$@" -o front.data -- hosts front 400 "$ids" 7000 10.0.1.2 10.0.2.2
wait
