#!lua flags=allow-oom
-- Renews an entry of `parameters` or `reports`, adding it first if a value is given and fits.
-- An empty value is a value. Returns the entry's size, or -1 if there is none and -2 for no room.

local name, limit, field, value = take(), take_number(), take(), take()
local entries, share = prefix .. name, name .. '_bytes'

if call('HEXISTS', entries, field) == 0 then
  local size = 2 * #field + #(value or '') + FLEET_OVERHEAD
  if counter(share) + size > limit or not has_room(size) then return -2 end
  if not value then return -1 end
  call('HSET', entries, field, value)
  charge(size, share)
end
call('ZADD', entries .. ':used', now_ms(), field)
return call('HSTRLEN', entries, field)
