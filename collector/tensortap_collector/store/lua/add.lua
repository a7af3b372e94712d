#!lua
-- Drops a repeat, or appends a batch and applies its updates. ingest.py builds the arguments.
-- The shebang makes a Redis at its maxmemory refuse the whole script, never a part of it.

local LOOKUP_OVERHEAD = 80 -- an estimate of what Redis spends beside the payload
local MAX_LOOKUP = 16000 -- characters of batch ids: over 1,000 batches
local CHUNK = 1000 -- unpack fails at 8,000 values

local limit, segment_bytes, segment_ms = take_number(), take_number(), take_number()
local series_limit = take_number()
local signal, digest, need, size = take(), take(), take_number(), take_number()
local items, received, data, lookups, rows = take(), take(), take(), take(), take()
local series_names, series_rows = take(), take()

if call('HEXISTS', prefix .. 'seen', digest) == 1 then
  call('HINCRBY', state, 'repeats', 1)
  return 'repeat'
end
if counter('bytes') + need > limit then return 'full' end

local now = now_ms()

local segment = counter('segment:' .. signal)
local lookup = segment_key(signal, segment)
local started, filled = unpack(call('HMGET', lookup, 'started', 'filled'))
if started and (now - started > segment_ms or tonumber(filled) > segment_bytes) then
  segment = call('HINCRBY', state, 'segment:' .. signal, 1)
  lookup, started = segment_key(signal, segment), nil
end

local id = call('XADD', prefix .. 'batches:' .. signal, '*',
  'items', items, 'received', received, 'data', data)
call('XADD', prefix .. 'catalog:' .. signal, id,
  'items', items, 'size', size, 'digest', digest, 'segment', segment, 'rows', rows)
call('HSET', prefix .. 'seen', digest, 1)
call('HINCRBY', state, 'stored:' .. signal, items)
charge(size)

-- Appends the entry to what each hashed id leads to, unless that already holds `unless`.
local function index_lookups(hashes, entry, unless)
  -- No field name here is HASH bytes long, so none can collide with a hashed id.
  if not started then started = call('HSET', lookup, 'started', now, 'filled', 0) end
  local grown = 0
  for first = 1, #hashes, HASH * CHUNK do
    local fields, updates = {}, {}
    for at = first, math.min(first + HASH * CHUNK - 1, #hashes), HASH do
      fields[#fields + 1] = hashes:sub(at, at + HASH - 1)
    end
    for i, known in ipairs(call('HMGET', lookup, unpack(fields))) do
      if not known or #known < MAX_LOOKUP and not (unless and known:find(unless, 1, true)) then
        updates[#updates + 1] = fields[i]
        updates[#updates + 1] = known and known .. ' ' .. entry or entry
        grown = grown + #entry + (known and 4 or LOOKUP_OVERHEAD)
      end
    end
    if #updates > 0 then call('HSET', lookup, unpack(updates)) end
  end
  call('HINCRBY', lookup, 'filled', unless and grown or size + grown)
  call('HINCRBY', lookup, 'bytes', grown)
  charge(grown)
end

local function index_rows()
  for at = 1, #rows, ROW do
    call('ZADD', prefix .. 'timeline:' .. signal, 0, rows:sub(at, at + ROW - 1) .. id)
  end
end

local function note_fleet()
  local grown, records = 0, prefix .. 'workers:records'
  for _ = 1, take_number() do
    local worker, record = take(), take()
    local known = call('HGET', records, worker)
    if record ~= known then
      call('HSET', records, worker, record)
      grown = grown + #record - (known and #known or -2 * (#worker + FLEET_OVERHEAD))
    end
    call('ZADD', prefix .. 'workers', now, worker)
  end
  for _ = 1, take_number() do
    local model = take()
    grown = grown + call('ZADD', prefix .. 'models', now, model) * (#model + FLEET_OVERHEAD)
  end
  local inventories = prefix .. 'workers:inventories'
  for _ = 1, take_number() do
    local worker, record = take(), take()
    local known = call('HGET', inventories, worker)
    -- A record begins with the worker's time, so a batch that comes late changes nothing.
    if not known or struct.unpack('>I8', record) > struct.unpack('>I8', known) then
      call('HSET', inventories, worker, record)
      grown = grown + #record - (known and #known or -(#worker + FLEET_OVERHEAD))
    end
  end
  charge(grown, 'fleet_bytes')
end

local function count_issues(count)
  --include count_issue
  for _ = 1, count do count_issue() end
end

local function index_requests()
  for _ = 1, take_number() do
    local issue_id, entry, hashes = take(), take(), take()
    index_lookups(hashes, issue_id .. entry, issue_id)
  end
end

local function count_series()
  --include count_series
end

-- Redis does not roll back, and the batch is stored by now: a damaged key must not fail the call.
local intact = pcall(function()
  local issues = take_number()
  if issues > 0 then
    count_issues(issues)
    index_requests()
  end
  note_fleet()
end)
intact = pcall(index_lookups, lookups, id) and intact
intact = pcall(index_rows) and intact
if series_names ~= '' then intact = pcall(count_series) and intact end
if not intact then call('HINCRBY', state, 'index_errors', 1) end
return 'added'
