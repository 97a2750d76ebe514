-- Each function's percentiles over the whole fleet, by build.
with buckets as (
    select h.module, h.function as name, h.build_id, h.duration_ns, sum(h.calls) as n, max(h.slowest_ns) as slowest_ns
    from histograms h
    group by 1, 2, 3, 4
), ranked as (
    select *,
        sum(n) over (partition by module, name, build_id order by duration_ns) as reached,
        sum(n) over (partition by module, name, build_id) as total
    from buckets
)
select name, module, build_id, max(total) as timed_calls,
    least(min(case when 2 * reached >= total then duration_ns end), max(slowest_ns)) as p50_ns,
    least(min(case when 100 * reached >= 99 * total then duration_ns end), max(slowest_ns)) as p99_ns,
    max(slowest_ns) as max_ns
from ranked
group by 1, 2, 3
order by p99_ns desc, 1, 2, 3;
