#!lua flags=allow-oom
-- Sets an issue's status, unless a later change got here first.

--include issue_changed
--include issue_stub

local id, status, time = take(), take(), take()
local issue = issue_key(id)
if tonumber(time) > (tonumber(call('HGET', issue, 'status_at')) or 0) then
  call('HSET', issue, 'status', status, 'status_at', time)
  call('HDEL', issue, 'regressed')
  call('ZREM', prefix .. 'issues:singles', id)
  note_change(id)
end
