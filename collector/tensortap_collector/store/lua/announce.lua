#!lua flags=allow-oom
-- On the issue's home shard: queues an episode's notices, unless some collector already has.

--include issue_stub
--include outbox

local MAX_NOTICES = 5000

local issue, episode = issue_key(take()), take()
if tonumber(episode) <= (tonumber(call('HGET', issue, 'announced')) or -1) then return end
call('HSET', issue, 'announced', episode)
while taken < #ARGV do
  local notice = take()
  if call('ZCARD', outbox) < MAX_NOTICES then
    charge(call('ZADD', outbox, now_ms(), notice) * NOTICE_SIZE, 'issue_bytes')
  else
    call('HINCRBY', state, 'notices_dropped', 1)
  end
end
