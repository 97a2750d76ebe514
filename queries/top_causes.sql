-- What the fleet loses time to: stalls by their chief cause and where it struck.
with seen as (
    -- A stall that had not ended in one snapshot is there again in the next.
    select *, row_number() over (partition by run, tid, start_ns order by duration_ns desc) as nth
    from stalls
)
select cause, path, count(*) as stalls, count(distinct host) as hosts, sum(lost_ns) as lost_ns, max(duration_ns) as worst_ns
from seen
where nth = 1
group by 1, 2
order by 5 desc, 1, 2;
