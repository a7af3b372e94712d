#!lua flags=no-writes
-- The shard's counters, and those of each destination and signal.

local exports = {}
for _, signal in ipairs(SIGNALS) do
  for name in pairs(destinations(signal)) do
    local counts = call('HMGET', export_key(signal, name), 'exported', 'parked', 'lost', 'dropped')
    exports[#exports + 1] = {name, signal, backlog(signal, name), unpack(counts)}
  end
end
return {call('HGETALL', state), exports}
