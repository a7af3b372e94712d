#!lua flags=no-writes
-- The resource and the status of each process that is named.

local rows = {}
for i, member in ipairs(ARGV) do
  rows[i] = call('HMGET', prefix .. 'beat:' .. member, 'worker', 'status')
end
return rows
