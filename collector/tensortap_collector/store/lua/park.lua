#!lua flags=allow-oom
-- Settles a batch that a destination refused, keeping a copy of what it refused if there is room.

--include parking

local signal, name, id, items, lost = take(), take(), take(), take_number(), take_number()
local limit, may_wait = take_number(), take() == '1'
local copy, refused, reason, data = take(), take_number(), take(), take()

local size = math.floor((#data + #reason) * 1.25) + PARKED_OVERHEAD -- the allocator rounds up
local fits = is_retry(id) or counter('parked_bytes') + size <= limit and has_room(size)
if may_wait and not fits then return 'waiting' end
if not settle(signal, name, id) then return 'settled' end

local export, now = export_key(signal, name), now_ms()
call('HINCRBY', export, 'exported', items - lost - refused)
call('HINCRBY', export, 'lost', lost)
call('HINCRBY', export, fits and 'parked' or 'lost', refused)
if not fits then return 'lost' end
call('HSET', refused_key(copy),
  'at', now, 'items', refused, 'reason', reason, 'data', data, 'bytes', size)
call('ZADD', parked_key(signal, name), 0, parked_member(now, copy))
charge(size, 'parked_bytes')
return 'parked'
