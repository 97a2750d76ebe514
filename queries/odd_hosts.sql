-- The hosts on which a function's p50 or p99 is three times that of the median host, by the rule of `slowcall report`.
with ranked as (
    select h.module, h.function as name, h.host, h.duration_ns,
        sum(h.calls) over (partition by h.module, h.function, h.host order by h.duration_ns) as reached,
        sum(h.calls) over (partition by h.module, h.function, h.host) as total
    from histograms h
), times as (
    select module, name, host, percentile, min(duration_ns) as ns, max(total) * (100 - max(share)) as weight
    from ranked
    cross join (values ('p50', 50, 100), ('p99', 99, 1000)) as wanted (percentile, share, fewest_calls)
    where total >= fewest_calls and 100 * reached >= share * total
    group by 1, 2, 3, 4
), ordered as (
    select *,
        row_number() over (partition by module, name, percentile order by ns) as nth,
        count(*) over (partition by module, name, percentile) as hosts
    from times
), compared as (
    select *, min(case when 2 * nth >= hosts then ns end) over (partition by module, name, percentile) as median_ns
    from ordered
)
select host, name, module, percentile, ns, median_ns, hosts
from compared
where hosts >= 3 and ns >= 3 * median_ns and ns >= median_ns + 1000
order by cast(ns - median_ns as double) * weight desc, 1, 2, 3, 4;
