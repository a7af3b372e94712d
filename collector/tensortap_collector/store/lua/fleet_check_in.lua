#!lua flags=allow-oom
-- Notes that a collector can take heartbeats, and gives it the patrol's lease if that is free.
-- Returns the time, whether it has the lease, and for each collector: since when it has been up,
-- its last check-in, and the gap between check-ins that makes a lapse.

local name, lapse, disturbed = take(), take_number(), take() == '1'
local FORGET_AFTER = 3600 * 1000

local now, key, lease = now_ms(), prefix .. 'patrol:collectors', prefix .. 'patrol:lease'
local known = as_table(call('HGETALL', key))
local since, last = (known[name] or ''):match('(%d+) (%d+)')
if not known[name] then charge(#name + FLEET_OVERHEAD) end
if disturbed or not since or now - last > lapse then since = now end
call('HSET', key, name, string.format('%d %d %d', since, now, lapse))

for other, times in pairs(known) do
  if other ~= name and now - times:match(' (%d+)') > FORGET_AFTER then
    call('HDEL', key, other)
    charge(-(#other + FLEET_OVERHEAD))
  end
end

-- Held by name, so that a collector which restarts need not wait for its own lease to run out.
local leads = (call('GET', lease) or name) == name
if leads then call('SET', lease, name, 'PX', 2 * lapse) end
return {now, leads and 1 or 0, call('HGETALL', key)}
