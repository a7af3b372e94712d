-- Tells collectors that an issue's head or status is no longer what they have read.
-- The shard adds up how far stamps move, so a reader can tell whether it has found every change.
-- A stamp is a time and not a count, which a Redis that lost writes would give out twice.
local function note_change(issue)
  local time = call('TIME')
  local stamp = time[1] * 1e6 + time[2]
  local moved = stamp - (call('HGET', issue, 'changed') or 0)
  local total = (counter('issue_changes') + moved) % 2^52
  call('HSET', issue, 'changed', string.format('%.0f', stamp))
  call('HSET', state, 'issue_changes', string.format('%.0f', total))
end
