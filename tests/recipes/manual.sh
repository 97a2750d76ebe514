#!/usr/bin/env bash
# Usage: manual.sh POSTGRESQL_BIN
# Runs each file in ./blocks, in a fresh copy of a folder that has all that the manual's examples assume. The servers that
# they trace are started first. Run it in new namespaces for the network and for processes, so that nothing of it is left.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/../..")
work=$PWD
export postgresql_bin=$1 tables=$work/tables HOME=$work/home PATH=$checkout/target/python/bin:$PATH
export no_proxy='*' NO_PROXY='*' SPARK_LOCAL_IP=127.0.0.1 SPARK_LOCAL_HOSTNAME=localhost
ip link set lo up
mkdir -p "$HOME/.local/share/bash-completion/completions" assumed/symbols

redis-server --bind 127.0.0.1 --save '' --enable-debug-command yes >redis.log &
export redis=$!

as_nobody=(setpriv --reuid=65534 --regid=65534 --clear-groups)
"${as_nobody[@]}" "$postgresql_bin/initdb" --no-sync -A trust -U test data >/dev/null
"${as_nobody[@]}" "$postgresql_bin/postgres" -D data -h 127.0.0.1 -k '' 2>postgres.log &
export postgres=$!

echo 'class Idle { public static void main(String[] none) throws Exception { System.out.println("up"); Thread.sleep(1L << 40); } }' >Idle.java
java Idle.java >java.log &
export java=$!

# An OpenTelemetry collector that takes everything.
node -e 'require("http").createServer((request, reply) => request.resume().on("end", () => reply.end())).listen(4318, "127.0.0.1")' &

until redis-cli ping && psql -h 127.0.0.1 -U test -c '' postgres && grep up java.log && curl -s localhost:4318; do sleep 0.1; done &>/dev/null

# Stands for the reader, who ends `view` and an open-ended `record` with Ctrl-C, once a slow request has come.
slowcall() {
    case "$*" in
    *--duration*) command slowcall "$@"; return ;;
    view* | "record -p"*) ;;
    *) command slowcall "$@"; return ;;
    esac
    set -m
    rm -f said
    command slowcall "$@" &>said &
    until grep -qs 'tracing\|http://' said; do kill -0 $! && sleep 0.1 || return; done
    redis-cli -r 100 ping >/dev/null
    redis-cli debug sleep 0.2 >/dev/null
    sleep "${patience:-0}"
    [[ $* != *--when* ]] || command slowcall snapshot "$3"
    kill -INT $!
    wait $! || [[ $1 == view && $? == 130 ]]
}
export -f slowcall

cd assumed
cp ../orders shop
touch server.js
ln -s "$checkout"/{examples,queries} .
"$checkout/tests/workloads/hosts.sh" traceparent >/dev/null
(
    patience=1 slowcall record -p "$redis"
    slowcall record -p "$redis" --when 'request > 20ms' -o snapshots
    for host in app db; do slowcall record -p "$redis" -o "$host"; done
)

for block in "$work"/blocks/*; do
    cp -a "$work/assumed" "$block.folder"
    cd "$block.folder"
    bash -eo pipefail "$block" &>"$block.log" || { cat "$block" "$block.log" && exit 1; }
    echo "ran $block"
done
