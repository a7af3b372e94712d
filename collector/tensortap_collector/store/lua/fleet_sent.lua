#!lua flags=allow-oom
-- Empties a report whose record has been stored. The entry stays, so that it is not made again.

local field = take()
local size = call('HSTRLEN', prefix .. 'reports', field)
if size > 0 then
  call('HSET', prefix .. 'reports', field, '')
  charge(-size, 'reports_bytes')
end
