#!lua flags=allow-oom
-- Creates or renews the caller's destinations, and forgets those that nobody renews any more.

local grace = take_number()

-- This clock runs only while some collector does, so an outage of them all forgets nothing.
local MAX_TICK = 5000
local now = now_ms()
local tick = math.max(0, math.min(now - counter('clock_read'), MAX_TICK))
local clock = call('HINCRBY', state, 'clock', tick)
call('HSET', state, 'clock_read', now)

while taken < #ARGV do
  local signal, name, drops = take(), take(), take()
  local export = export_key(signal, name)
  if not destinations(signal)[name] then
    -- From the start: a new destination gets all that is still held.
    call('XGROUP', 'CREATE', prefix .. 'batches:' .. signal, name, 0, 'MKSTREAM')
    call('DEL', export)
    call('HSET', export, 'skipped', counter('trimmed:' .. signal))
  end
  call('HSET', export, 'renewed', clock, 'drops', drops)
end

for _, signal in ipairs(SIGNALS) do
  for name in pairs(destinations(signal)) do
    if clock - (call('HGET', export_key(signal, name), 'renewed') or 0) > grace then
      call('HINCRBY', state, 'abandoned', backlog(signal, name))
      call('XGROUP', 'DESTROY', prefix .. 'batches:' .. signal, name)
      call('DEL', export_key(signal, name))
    end
  end
end
