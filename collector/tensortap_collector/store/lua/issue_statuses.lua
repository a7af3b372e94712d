#!lua flags=no-writes
-- One step of a scan: the next cursor, some of this shard's issues by the status that was last set
-- here, and those of them that have occurred since. Each list is a space-separated string.

local cursor, scored = unpack(call('ZSCAN', prefix .. 'issues:touched', take(), 'COUNT', take()))
local set_to, occurred, issues = {open = {}, resolved = {}, muted = {}}, {}, prefix .. 'issue:'
for i = 1, #scored, 2 do
  local id = scored[i]
  local status, set_at, last = unpack(call('HMGET', issues .. id, 'status', 'status_at', 'last'))
  table.insert(set_to[status or 'open'], id)
  if last and (not set_at or tonumber(last) > tonumber(set_at)) then table.insert(occurred, id) end
end
local reply = {cursor}
for _, ids in ipairs({set_to.open, set_to.resolved, set_to.muted, occurred}) do
  table.insert(reply, table.concat(ids, ' '))
end
return reply
