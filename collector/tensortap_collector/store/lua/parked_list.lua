#!lua flags=no-writes
-- The newest parked batches below a position, for each signal and destination.

--include parking

local wanted, below, count, rows = queues(take(), take()), take(), take(), {}
for _, queue in ipairs(wanted) do
  local key = parked_key(unpack(queue))
  local members = call('ZRANGE', key, '(' .. below, '-', 'BYLEX', 'REV', 'LIMIT', 0, count)
  for _, member in ipairs(members) do
    local fields = call('HMGET', refused_key(member:sub(9)), 'items', 'bytes', 'reason')
    if fields[1] then rows[#rows + 1] = {member, queue[1], queue[2], unpack(fields)} end
  end
end
return rows
