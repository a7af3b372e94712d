-- Tells collectors that an issue's head or status is no longer what they have read.
-- A time and not a count, which a Redis that lost its latest writes would give out twice.
local function note_change(issue)
  local time = call('TIME')
  local stamp = time[1] .. string.format('%06d', time[2])
  call('HSET', issue, 'changed', stamp)
  call('HSET', state, 'issues_changed', stamp)
end
