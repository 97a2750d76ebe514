#!/usr/bin/env bash
# Containers under Docker, and a pod under Podman, with their default seccomp and AppArmor profiles.
# shellcheck source=tests/recipes/common.sh disable=SC2046 # a documented remedy is several options
. "$(dirname "$0")/common.sh"

# The volume keeps the plans, which take long to make under emulation.
sidecar=(docker run --rm --pid container:redis --network none -v plans:/cache -e XDG_CACHE_HOME=/cache)

tidy() {
    docker rm --force redis slowcall
    podman pod rm --force --time 0 --all
    sysctl kernel.perf_event_paranoid=3 kernel.yama.ptrace_scope=0
}

# Starts Redis with these options, and sets `pid`.
start_redis() {
    docker run --detach --name redis "$@" redis
    pid=$(container_pid docker redis)
    remember "$pid"
    has "/proc/$pid/status" '^Uid:\s+999'
}

is_confined() {
    has "/proc/$1/status" '^Seccomp:\s+2'
    has "/proc/$1/attr/apparmor/current" 'default.* .enforce'
}

case_images() {
    import_images docker
}

case_launch() {
    bash <(recipe '-- redis-server') >recorder 2>&1 &
    await_line 'Ready to accept' cat recorder
    pid=$(container_pid docker redis)
    is_confined "$pid"
    catches_stall "$pid" cat recorder
    explains_stall "/proc/$pid/root/data/snapshots"
    docker stop -t 600 redis
    wait $!
    cat recorder
}

case_from_the_host() {
    start_redis
    bash -c "exec $(recipe 'docker inspect')" >recorder 2>&1 &
    catches_stall "$pid" cat recorder
    kill $! && wait $!
    explains_stall snapshots
    is_unharmed "$pid"
}

case_sidecar() {
    start_redis
    is_confined "$pid"
    sysctl kernel.yama.ptrace_scope=2
    bash <(recipe '--pid container:redis') >recorder 2>&1 &
    catches_stall "$pid" cat recorder
    is_confined "$(container_pid docker slowcall)"
    docker exec slowcall slowcall snapshot 1
    docker stop -t 600 slowcall
    wait $!
    cat recorder
    explains_stall "$(docker volume inspect --format '{{.Mountpoint}}' snapshots)"
    is_unharmed "$pid"
}

case_capabilities() {
    start_redis
    is_refused 'another user.*--cap-add SYS_PTRACE' 1 "${sidecar[@]}" my-slowcall
    is_refused 'DAC_OVERRIDE' 1 "${sidecar[@]}" --cap-drop ALL --cap-add SYS_PTRACE my-slowcall
    works 1 "${sidecar[@]}" --cap-drop ALL --cap-add SYS_PTRACE $(documented '--cap-add DAC_OVERRIDE') my-slowcall
    is_unharmed "$pid"
}

case_kernel_events() {
    start_redis
    local more
    read -ra more <<<"--cap-add SYS_PTRACE $(documented '--cap-add BPF --cap-add PERFMON')"
    works 1 "${sidecar[@]}" "${more[@]}" my-slowcall
    has tried '^ok +BPF' '^limited +perf' 'no samples'
    sysctl $(documented 'kernel.perf_event_paranoid=2')
    works 1 "${sidecar[@]}" "${more[@]}" my-slowcall
    has tried '^ok +BPF' '^ok +perf'
    ! grep -E '^slowcall: .*(BPF|samples)' tried || fail "something is still missing"
    is_unharmed "$pid"
}

case_seccomp_for_the_target_alone() {
    start_redis
    local unfiltered=("${sidecar[@]}" --cap-add SYS_PTRACE --security-opt seccomp=unconfined)
    is_refused 'seccomp filter.*SYS_ADMIN; give .* the same seccomp profile' 1 "${unfiltered[@]}" my-slowcall
    works 1 "${sidecar[@]}" --cap-add SYS_PTRACE \
        $(documented '--cap-add SYS_ADMIN --security-opt seccomp=unconfined') my-slowcall
    is_unharmed "$pid"
}

case_apparmor_for_the_sidecar_alone() {
    start_redis --security-opt apparmor=unconfined
    is_refused 'AppArmor confines slowcall as docker-default.*apparmor=unconfined' 1 \
        "${sidecar[@]}" --cap-add SYS_PTRACE my-slowcall
    works 1 "${sidecar[@]}" --cap-add SYS_PTRACE $(documented '--security-opt apparmor=unconfined') my-slowcall
    is_unharmed "$pid"
}

case_pod() {
    import_images podman
    recipe 'kind: Pod' >pod.yaml
    podman kube play pod.yaml
    pid=$(container_pid podman cache-redis)
    await_line 'slowcall: tracing' podman logs cache-slowcall
    catches_another_stall "$pid" podman logs cache-slowcall
    podman restart --time 60 cache-redis
    pid=$(container_pid podman cache-redis)
    catches_another_stall "$pid" podman logs cache-slowcall
    is_confined "$pid"
    is_confined "$(container_pid podman cache-slowcall)"
    nsenter --net --target "$pid" curl --silent --show-error http://127.0.0.1:9464/metrics >metrics
    has metrics '^slowcall_snapshots_total [1-9]'
    podman stop --time 600 cache-slowcall
    podman logs cache-slowcall
    ! grep slowcall "/proc/$pid/maps" || fail "Redis is still patched"
    [ "$(ask "$pid" ping)" = PONG ]
}

run_cases "$@"
