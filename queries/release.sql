-- Before and after a release: each function in the two builds of its module that were first seen last.
with buckets as (
    select h.module, h.function as name, h.build_id, h.duration_ns,
        sum(h.calls) as n, max(h.slowest_ns) as slowest_ns, min(h.unix_ns) as seen_ns
    from histograms h
    group by 1, 2, 3, 4
), ranked as (
    select *,
        sum(n) over (partition by module, name, build_id order by duration_ns) as reached,
        sum(n) over (partition by module, name, build_id) as total,
        min(seen_ns) over (partition by module, build_id) as released_ns
    from buckets
), builds as (
    select module, name, build_id,
        dense_rank() over (partition by module order by max(released_ns) desc, build_id) as age,
        least(min(case when 2 * reached >= total then duration_ns end), max(slowest_ns)) as p50_ns,
        least(min(case when 100 * reached >= 99 * total then duration_ns end), max(slowest_ns)) as p99_ns
    from ranked
    where total >= 100
    group by 1, 2, 3
)
select a.name, a.module, b.build_id as build_before, a.build_id as build_after,
    b.p50_ns as p50_before_ns, a.p50_ns as p50_after_ns, b.p99_ns as p99_before_ns, a.p99_ns as p99_after_ns
from builds a
join builds b on b.module = a.module and b.name = a.name and b.age = 2
where a.age = 1
order by a.p99_ns - b.p99_ns desc, 1, 2;
