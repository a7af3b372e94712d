#!lua flags=no-writes
-- What a hashed id leads to (a trace's batches, a request's issues):
-- a space-separated string for each segment.

local signal, hash = take(), take()
local found = {}
for number = counter('oldest_segment:' .. signal), counter('segment:' .. signal) do
  found[#found + 1] = call('HGET', segment_key(signal, number), hash) or nil
end
return found
