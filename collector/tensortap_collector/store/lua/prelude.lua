-- Precedes every script. Keys share the prefix's hash tag, so they are all in its Cluster slot.
local prefix = KEYS[1]
local state = prefix .. 'state'
local call = redis.call
local SIGNALS = {'traces', 'logs', 'metrics'}

-- Widths that timeline.py packs too.
local HASH, ROW = 8, 29
local EVERYTHING = string.rep('\0', HASH)

-- What Redis spends on a worker or a model, beside its text.
local FLEET_OVERHEAD = 200

local taken = 0
local function take()
  taken = taken + 1
  return ARGV[taken]
end

local function take_number()
  return tonumber(take())
end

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
local function has_room(size)
  local budget = counter('budget')
  return size <= 0 or budget == 0 or counter('bytes') + size <= budget
end

local function as_table(pairs_list)
  local fields = {}
  for i = 1, #pairs_list, 2 do fields[pairs_list[i]] = pairs_list[i + 1] end
  return fields
end

local function export_key(signal, destination)
  return prefix .. 'export:' .. signal .. ':' .. destination
end

local function segment_key(signal, number)
  return prefix .. 'lookup:' .. signal .. ':' .. number
end

-- Each destination of a signal, with the id of the last batch that it has read.
local function destinations(signal)
  local stream, found = prefix .. 'batches:' .. signal, {}
  if call('EXISTS', stream) == 1 then
    for _, group in ipairs(call('XINFO', 'GROUPS', stream)) do
      group = as_table(group)
      found[group['name']] = group['last-delivered-id']
    end
  end
  return found
end

-- An issue's members in issues:timeline.
local function issue_rows(id, service, last_seen)
  local position = struct.pack('>I8', tonumber(last_seen)) .. id
  return EVERYTHING .. position, service .. position
end

-- The items that a destination has yet to take.
local function backlog(signal, destination)
  local left = counter('stored:' .. signal)
  local key = export_key(signal, destination)
  local counts = call('HMGET', key, 'skipped', 'exported', 'lost', 'dropped', 'parked')
  for _, settled in ipairs(counts) do
    left = left - (settled or 0)
  end
  return left
end
