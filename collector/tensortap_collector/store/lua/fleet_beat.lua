#!lua flags=allow-oom
-- Keeps a process's latest heartbeat. It has a bound of its own, and a full Redis must not make
-- the fleet look dead. fleet_beats.py unpacks the pulse, and gives the overhead.

local PULSE, LIVE, LEFT = '>I8I8I8I4B', 0, 1

local limit, overhead, member = take_number(), take_number(), take()
local sequence, goodbye = take_number(), take() == '1'
local interval, lapse = take_number(), take_number()
local route, worker, status, whole = take(), take(), take(), take()

local key, now = prefix .. 'beat:' .. member, now_ms()
local pulse, old_size = unpack(call('HMGET', key, 'pulse', 'bytes'))
local since = now
if pulse then
  local old_sequence, seen, old_since, _, _, route_at = struct.unpack(PULSE, pulse)
  if sequence < old_sequence or (sequence == old_sequence and not goodbye) then return 'late' end
  -- The collector does not count: a load balancer may pick another for each heartbeat.
  local same_relay = cjson.decode(pulse:sub(route_at))[2] == cjson.decode(route)[2]
  if same_relay and now - seen <= lapse then since = old_since end
end

local outcome, others = 'kept', counter('beat_bytes') - (old_size or 0)
local size = overhead + 3 * #member + #route + #worker + #status
-- Layers give way first, so that there is still room to know who is alive.
if others + size + #whole > limit * 0.75 or not has_room(size + #whole - (old_size or 0)) then
  outcome, whole = 'lean', ''
  if not pulse and (others + size > limit or not has_room(size)) then return 'full' end
end
size = size + #whole

pulse = struct.pack(PULSE, sequence, now, since, interval, goodbye and LEFT or LIVE) .. route
call('HSET', key, 'pulse', pulse, 'worker', worker, 'status', status, 'whole', whole, 'bytes', size)
call('ZADD', prefix .. 'beats', 0, member)
if goodbye then
  call('ZADD', prefix .. 'beats:ended', now, member)
else
  call('ZREM', prefix .. 'beats:ended', member)
end
charge(size - (old_size or 0), 'beat_bytes')
return outcome
