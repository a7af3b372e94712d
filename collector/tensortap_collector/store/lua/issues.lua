#!lua flags=no-writes
-- This shard's part of each of the given issues.

local parts = {}
for _, id in ipairs(ARGV) do
  local issue = prefix .. 'issue:' .. id
  local part = call('HMGET', issue, 'rank', 'head', 'count', 'first', 'last', 'workers')
  if part[1] then parts[#parts + 1] = {id, unpack(part)} end
end
return parts
