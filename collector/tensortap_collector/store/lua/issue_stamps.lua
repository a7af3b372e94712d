#!lua flags=no-writes
-- One step of a scan: the next cursor, some of this shard's issues, and when each last changed.
-- Each list is a space-separated string.

local cursor, scored = unpack(call('ZSCAN', prefix .. 'issues:touched', take(), 'COUNT', take()))
local ids, stamps, issues = {}, {}, prefix .. 'issue:'
for i = 1, #scored / 2 do
  ids[i] = scored[2 * i - 1]
  stamps[i] = call('HGET', issues .. ids[i], 'changed') or '0'
end
return {cursor, table.concat(ids, ' '), table.concat(stamps, ' ')}
