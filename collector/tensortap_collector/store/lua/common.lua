-- What every subject uses: the shard's keys, its clock, its byte budget and leases.
-- scripts.py explains how these files become scripts. Names in capitals that no file declares
-- come from Python's `define`.

-- Keys share the prefix's hash tag, so they are all in its Cluster slot.
local prefix = KEYS[1]
local state = prefix .. 'state'
local call = redis.call

-- script: no-writes
local function now_ms()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function counter(field)
  return tonumber(call('HGET', state, field)) or 0
end

-- Records growth, or with a negative size its release, in the total and in one of its shares.
local function charge(size, share)
  if size == 0 then return end -- also -0, which HINCRBY refuses
  call('HINCRBY', state, 'bytes', size)
  if share then call('HINCRBY', state, share, size) end
end

-- For what has a share of its own: the shares are limits, and reserve nothing from batches.
local function room_left()
  local budget = counter('budget')
  return budget == 0 and math.huge or budget - counter('bytes')
end

local function has_room(size) return size <= 0 or size <= room_left() end

local function as_table(pairs_list)
  local fields = {}
  for i = 1, #pairs_list, 2 do fields[pairs_list[i]] = pairs_list[i + 1] end
  return fields
end

-- A sorted set's lowest member and its score, or nil.
local function least_recent(key)
  local member, time = unpack(call('ZRANGE', key, 0, 0, 'WITHSCORES'))
  return member, tonumber(time)
end

-- Takes or renews a lease, or with a duration of 0 gives it up. Returns 1 unless another has it.
-- It is held by name, so that a collector which restarts need not wait for its own to run out.
-- script: allow-oom
local function hold_lease(name, holder, duration_ms)
  local key = prefix .. name .. ':lease'
  if (call('GET', key) or holder) ~= holder then return 0 end
  if duration_ms > 0 then call('SET', key, holder, 'PX', duration_ms) else call('DEL', key) end
  return 1
end

-- Redis refuses this script whenever it would refuse a write, although PING still answers.
-- script: writes
local function bytes_if_writable()
  return counter('bytes')
end
