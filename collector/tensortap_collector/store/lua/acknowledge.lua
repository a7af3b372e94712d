#!lua flags=allow-oom
-- Settles batches for one destination. Only those still pending count, so a repeat adds nothing.

--include parking

local signal, destination, lost = take(), take(), take_number()
local settled = 0
while taken < #ARGV do
  local id, items = take(), take_number()
  if settle(signal, destination, id) then settled = settled + items end
end
if settled > 0 then
  lost = math.max(0, math.min(lost, settled)) -- the figure comes from the destination
  call('HINCRBY', export_key(signal, destination), 'exported', settled - lost)
  call('HINCRBY', export_key(signal, destination), 'lost', lost)
end
