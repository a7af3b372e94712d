-- Tells collectors that an issue's head or status is no longer what they have read, or has gone.
-- A reader that is more changes behind than there are issues does better to read those.
local function note_change(id)
  local log, issues = prefix .. 'issues:changes', call('ZCARD', prefix .. 'issues:touched')
  if issues == 0 then
    call('DEL', log)
  else
    call('XADD', log, 'MAXLEN', '~', issues, '*', 'id', id)
  end
end
