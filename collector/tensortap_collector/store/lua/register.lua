#!lua flags=allow-oom
-- Creates or renews the caller's destinations, and forgets those that nobody renews any more.

--include parking

local budget, grace = take(), take_number()
call('HSET', state, 'budget', budget)
if not grace then return end -- the caller does not know which destinations there should be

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

-- A part in each call, so as not to hold Redis for long. Returns whether none is left.
local function drop_refused(signal, name)
  for _, member in ipairs(call('ZRANGE', parked_key(signal, name), 0, 499)) do
    unpark(signal, name, member, true)
  end
  local retries = retries_key(signal, name)
  for _, id in ipairs(call('ZRANGE', retries, 0, 499)) do
    local items = call('HGET', refused_key(id), 'items') or 0
    call('HINCRBY', state, 'abandoned', items)
    call('HINCRBY', export_key(signal, name), 'lost', items)
    settle(signal, name, id)
  end
  return call('EXISTS', parked_key(signal, name), retries) == 0
end

for _, signal in ipairs(SIGNALS) do
  for name in pairs(destinations(signal)) do
    local renewed = call('HGET', export_key(signal, name), 'renewed') or 0
    if clock - renewed > grace and drop_refused(signal, name) then
      call('HINCRBY', state, 'abandoned', backlog(signal, name))
      call('XGROUP', 'DESTROY', prefix .. 'batches:' .. signal, name)
      call('DEL', export_key(signal, name))
    end
  end
end
