#!lua flags=no-writes
-- This shard's head of each of the given issues, in their order.

local heads = {}
for i, id in ipairs(ARGV) do heads[i] = call('HGET', prefix .. 'issue:' .. id, 'head') end
return heads
