#!lua flags=allow-oom
-- Retries or discards parked batches: one, or some of those that were parked by a given time.
-- Returns how many, their items, and that time, with which to call again until there are none.

--include parking

local wanted, id, retry = queues(take(), take()), take(), take() == 'retry'

-- Not the present time: after a failover, Redis's clock may be behind the one that parked them.
local latest = take_number()
if not latest then
  latest = 0
  for _, queue in ipairs(wanted) do
    local newest = call('ZRANGE', parked_key(unpack(queue)), -1, -1)[1]
    if newest then latest = math.max(latest, (struct.unpack('>I8', newest))) end
  end
end

local from, to = '-', '(' .. parked_member(latest + 1, '')
if id ~= '' then
  from = '[' .. parked_member(call('HGET', refused_key(id), 'at') or 0, id)
  to = from
end

local batches, items = 0, 0
for _, queue in ipairs(wanted) do
  local signal, name = unpack(queue)
  local members = call('ZRANGE', parked_key(signal, name), from, to, 'BYLEX', 'LIMIT', 0, 200)
  for _, member in ipairs(members) do
    batches, items = batches + 1, items + unpark(signal, name, member, retry)
  end
end
return {batches, items, latest}
