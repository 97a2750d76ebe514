-- Why the fleet's requests are slow, by the service and the host where the cause lies. A request that only waited for a slow
-- request of another service is left out, since that one has its cause.
with seen as (
    -- A request that had no reply in one snapshot is there again in the next.
    select *, row_number() over (partition by run, tid, start_ns order by duration_ns desc) as nth
    from slow_requests
), slow as (
    select * from seen where nth = 1
), by_sequence as (
    select distinct sequence_id from slow
), by_address as (
    select distinct address_id from slow
)
select service, host, root_cause, root_path, coalesce(peer, '') as peer,
    count(*) as requests, sum(lost_ns) as lost_ns, max(duration_ns) as worst_ns
from slow
left join by_sequence on by_sequence.sequence_id = slow.awaited_sequence_id
left join by_address on by_address.address_id = slow.awaited_address_id
where by_sequence.sequence_id is null and by_address.address_id is null
group by 1, 2, 3, 4, 5
order by 7 desc, 1, 2, 3, 4, 5;
