#!lua flags=allow-oom
-- Ends leases: the notices were sent, were dropped, or are postponed by some milliseconds.

--include outbox

local outcome, delay = take(), take_number()
while taken < #ARGV do
  if outcome == 'postponed' then
    call('ZADD', outbox, 'XX', now_ms() + delay, take())
  elseif call('ZREM', outbox, take()) == 1 then
    charge(-NOTICE_SIZE, 'issue_bytes')
    call('HINCRBY', state, 'notices_' .. outcome, 1)
  end
end
