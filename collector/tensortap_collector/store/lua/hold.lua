#!lua flags=allow-oom
-- Restarts the idle time of pending batches. A destination that Redis has forgotten has none.

--include parking

local signal, destination, consumer = take(), take(), take()
if destinations(signal)[destination] then
  while taken < #ARGV do
    local id = take()
    if is_retry(id) then
      call('ZADD', retries_key(signal, destination), 'XX', now_ms(), id)
    else
      call('XCLAIM', prefix .. 'batches:' .. signal, destination, consumer, 0, id, 'JUSTID')
    end
  end
end
