#!lua flags=allow-oom
-- Drops the live settings that have expired, then lists them all, or adds or removes one.
-- An entry is its start and its end, 8 bytes each, and then JSON.

local key, now, action = prefix .. 'settings', now_ms(), take()

local function remove(id, entry)
  call('HDEL', key, id)
  charge(-(#entry + FLEET_OVERHEAD))
end

local latest = 0
for id, entry in pairs(as_table(call('HGETALL', key))) do
  local from, to = struct.unpack('>I8I8', entry)
  if to <= now then remove(id, entry) else latest = math.max(latest, from) end
end

if action == 'list' then return {now, call('HGETALL', key)} end

local id = take()
local entry = call('HGET', key, id)
if action == 'remove' then
  if entry then remove(id, entry) end
elseif not entry and call('HLEN', key) < take_number() then
  -- No two start together, so that it is clear which is the later one.
  entry = struct.pack('>I8I8', math.max(now, latest + 1), now + take_number()) .. take()
  call('HSET', key, id, entry)
  charge(#entry + FLEET_OVERHEAD)
end
return {now, entry and {id, entry} or {}}
