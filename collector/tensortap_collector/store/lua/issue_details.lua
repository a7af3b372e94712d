#!lua flags=no-writes
-- This shard's samples and breakdowns of one issue.

local issue = prefix .. 'issue:' .. take()
local fields = as_table(call('HGETALL', issue))
if not fields.rank then return nil end
local inherited = as_table(call('HGETALL', issue .. ':inherited'))
local breakdowns = {}
for field, total in pairs(fields) do
  if field:sub(1, 3) == 'by:' then
    local values = call('ZRANGE', issue .. ':' .. field, 0, -1, 'WITHSCORES')
    for i = 1, #values, 2 do
      values[i + 1] = values[i + 1] - (inherited[field:sub(4) .. ':' .. values[i]] or 0)
    end
    breakdowns[#breakdowns + 1] = {field:sub(4), total, values}
  end
end
return {fields.rank, fields.best, call('ZRANGE', issue .. ':recent', 0, -1), breakdowns}
