#!lua flags=no-writes
-- One step of a scan: the next cursor, some of this shard's issues, and its head of each.

local cursor, scored = unpack(call('ZSCAN', prefix .. 'issues:touched', take(), 'COUNT', take()))
local ids, heads, issues = {}, {}, prefix .. 'issue:'
for i = 1, #scored / 2 do
  ids[i] = scored[2 * i - 1]
  heads[i] = call('HGET', issues .. ids[i], 'head') or ''
end
return {cursor, table.concat(ids, ' '), heads}
