#!lua flags=no-writes
-- Some fields of this shard's part of each of the given issues.

local fields, parts = {}, {}
for i = 1, take_number() do fields[i] = take() end
while taken < #ARGV do
  local id = take()
  local issue = prefix .. 'issue:' .. id
  if call('EXISTS', issue) == 1 then
    parts[#parts + 1] = {id, call('HMGET', issue, unpack(fields))}
  end
end
return parts
