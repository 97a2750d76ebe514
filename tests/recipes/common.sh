# What the scripts beside this one share. They run as root in the guest that scripts/build-debian-guest makes, and
# take their commands from docs/production.md. Each function whose name starts with `case_` is a test.
# shellcheck shell=bash disable=SC2317 # `eventually` calls the functions that it is given

here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
page=$here/../../docs/production.md
# shellcheck disable=SC2034 # for the scripts that include this
as_nobody='setpriv --reuid 65534 --regid 65534 --clear-groups'

fail() {
    echo "failed: $*" >&2
    exit 1
}

# The one block of code in the page that holds these words.
recipe() {
    awk -v words="$1" '
        /^```/ { if (inside && index(block, words)) { printf "%s", block; found++ } inside = !inside; block = ""; next }
        { block = block $0 "\n" }
        END { exit found != 1 }' "$page" || fail "the page has no single block with: $1"
}

# The page gives this remedy.
documented() {
    grep -qF -- "$1" "$page" || fail "the page lacks: $1"
    echo "$1"
}

eventually() {
    local deadline=$((SECONDS + 900))
    until "$@" >/dev/null 2>&1; do
        [ "$SECONDS" -lt "$deadline" ] || fail "gave up waiting for: $*"
        sleep 5
    done
}

# Usage: has FILE PATTERN...
has() {
    local file=$1 pattern
    shift
    for pattern in "$@"; do
        grep -qE -- "$pattern" "$file" || fail "no '$pattern' in: $(cat "$file")"
    done
}

main_pid() {
    systemctl show --property MainPID --value "$1"
}

# Each of a process's executable or shared mappings, with a checksum of the former.
code() {
    local range permissions rest start end
    grep -E '^\S+ (..x.|...s) ' "/proc/$1/maps" | grep -v vsyscall | while read -r range permissions rest; do
        start=$((0x${range%-*})) end=$((0x${range#*-}))
        echo "$range $permissions $rest"
        [[ $permissions != *x* ]] || dd if="/proc/$1/mem" bs=1M iflag=skip_bytes,count_bytes skip="$start" \
            count=$((end - start)) status=none | cksum
    done
}

# Talks to the Redis that is this process.
ask() {
    nsenter --net --target "$1" redis-cli "${@:2}"
}

await_redis() {
    eventually ask "$1" ping
}

# Notes a Redis's code, for `is_unharmed`.
remember() {
    await_redis "$1"
    code "$1" >"code-$1"
}

is_unharmed() {
    [ "$(ask "$1" ping)" = PONG ] || fail "Redis doesn't answer"
    code "$1" | diff "code-$1" - || fail "Redis's code is not as it was"
}

# Usage: await_line PATTERN COMMAND...
# Waits until the command, which prints a recorder's log, shows the line. A refusal ends the wait.
await_line() {
    local pattern=$1
    shift
    is_logged() {
        "$@" >log.new 2>&1
        mv log.new log
        grep -qE "$pattern|slowcall: can't" log
    }
    eventually is_logged "$@"
    has log "$pattern"
}

# Usage: catches_stall PID COMMAND...
# The flight recorder whose log the command prints writes a snapshot of a slow command in that Redis.
# A launched Redis is traced from its start, and says itself when it is ready.
catches_stall() {
    await_line 'slowcall: tracing|Ready to accept' "${@:2}"
    await_redis "$1"
    ask "$1" eval 'for i = 1, 2000000 do end' 0
    await_line 'processCommand took .*snapshot-' "${@:2}"
}

# The same for a Redis that has been restarted, whose recorder's log has the earlier ones' stalls too.
catches_another_stall() {
    local thread
    thread=$(awk '/^NSpid/ { print $NF }' "/proc/$1/status")
    await_redis "$1"
    is_caught() {
        ask "$1" eval 'for i = 1, 2000000 do end' 0
        "${@:2}" 2>&1 | grep -E "processCommand took .* on thread $thread: "
    }
    eventually is_caught "$@"
}

explains_stall() {
    slowcall explain "$1" >explained
    has explained 'took' 'processCommand'
}

# Usage: try PID [COMMAND...]
# Runs `doctor` and then `record` on a Redis, through a command such as `docker run`. Redis calls serverCron by itself.
try() {
    # shellcheck disable=SC2016 # the inner shell expands these
    "${@:2}" sh -c 'slowcall doctor -p $0; echo "doctor ended with $?"
        slowcall record -p $0 --only serverCron --duration 5s -o /tmp/try-$$.data; echo "record ended with $?"' "$1" >tried 2>&1
    cat tried
}

works() {
    try "$@"
    has tried '^ok +attach' 'doctor ended with 0' 'timed [1-9][0-9]* calls? of' 'record ended with 0'
}

# Usage: is_refused PATTERN PID [COMMAND...]
is_refused() {
    try "${@:2}"
    has tried "^[A-Za-z]+ +attach .*$1" 'doctor ended with 1' "^slowcall: can't .*$1" 'record ended with 1'
}

# Runs the cases that are named, or else all of them in the script's order, each in a folder of its own.
# `tidy` follows each.
run_cases() {
    local name status failures=0 began
    # shellcheck disable=SC2046 # one word for each case
    [ $# -gt 0 ] || set -- $(sed -n 's/^case_\(.*\)() {$/\1/p' "$0")
    for name in "$@"; do
        began=$SECONDS
        cd "$(mktemp -d)" || exit
        chmod 777 .
        (
            set -euo pipefail
            "case_$name"
        ) >output 2>&1
        status=$?
        tidy >/dev/null 2>&1
        echo "== $name: status $status after $((SECONDS - began)) s"
        cat output
        failures=$((failures + (status != 0)))
    done
    [ "$failures" -eq 0 ]
}

# Runs the page's unit beside Debian's own redis-server.service, and checks all that the page says of it.
unit_works() {
    local pid
    recipe 'slowcall-redis.service' >/etc/systemd/system/slowcall-redis.service
    systemctl start redis-server
    pid=$(main_pid redis-server)
    remember "$pid"
    journal() { journalctl --output cat "_SYSTEMD_INVOCATION_ID=$(systemctl show -P InvocationID slowcall-redis)"; }
    eval "$(documented 'systemctl enable --now slowcall-redis')"
    catches_stall "$pid" journal
    slowcall snapshot "$pid"
    curl --silent --show-error http://127.0.0.1:9464/metrics >metrics
    has metrics '^slowcall_call_duration_seconds_count.function="processCommand".* [1-9]'
    systemctl stop slowcall-redis
    is_unharmed "$pid"
    explains_stall /var/lib/slowcall/redis

    systemctl start slowcall-redis
    await_line 'slowcall: tracing' journal
    systemctl restart redis-server
    [ "$(main_pid redis-server)" != "$pid" ] || fail "Redis was not restarted"
    eventually grep -q slowcall-stubs "/proc/$(main_pid redis-server)/maps"
    catches_another_stall "$(main_pid redis-server)" journal

    # Redis's unit restarts it after a crash.
    local recorder
    recorder=$(main_pid slowcall-redis)
    pid=$(main_pid redis-server)
    kill -KILL "$pid"
    has_successor() { [[ $(main_pid redis-server) != @(0|"$pid") ]]; }
    eventually has_successor
    eventually grep -q slowcall-stubs "/proc/$(main_pid redis-server)/maps"
    catches_another_stall "$(main_pid redis-server)" journal
    [ "$(main_pid slowcall-redis)" = "$recorder" ] || fail "the recorder was restarted"
    systemctl disable --now slowcall-redis
}

# Usage: import_images ENGINE
import_images() {
    cp /usr/local/bin/slowcall /srv/my-slowcall/bin/
    tar -C /srv/my-slowcall -c . | "$1" import - my-slowcall
    tar -C /srv/redis -c . |
        "$1" import -c 'ENTRYPOINT ["entrypoint"]' -c 'CMD ["redis-server"]' -c 'WORKDIR /data' - redis
}

# Usage: container_pid ENGINE NAME
container_pid() {
    "$1" inspect --format '{{.State.Pid}}' "$2"
}
