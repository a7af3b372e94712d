#!lua flags=allow-oom
-- Takes batches that are to be retried, unless a collector has held them in the last `idle` ms.

--include parking

local key, idle, count = retries_key(take(), take()), take_number(), take()
local now, found = now_ms(), {}
local held_before = idle > 0 and now - idle or '+inf'
for _, id in ipairs(call('ZRANGE', key, 0, held_before, 'BYSCORE', 'LIMIT', 0, count)) do
  local items, data = unpack(call('HMGET', refused_key(id), 'items', 'data'))
  if data then
    call('ZADD', key, now, id)
    found[#found + 1] = {id, items, data}
  else
    call('ZREM', key, id) -- Redis has evicted it
  end
end
return found
