#!lua flags=allow-oom
-- Restarts the idle time of pending batches. A destination that Redis has forgotten has none.

local signal, destination, consumer = take(), take(), take()
if destinations(signal)[destination] then
  while taken < #ARGV do
    call('XCLAIM', prefix .. 'batches:' .. signal, destination, consumer, 0, take(), 'JUSTID')
  end
end
