#!lua
-- Drops a repeat, or appends a batch and applies its updates. ingest.py builds the arguments.
-- The shebang makes a Redis at its maxmemory refuse the whole script, never a part of it.

-- Estimates of what Redis spends beside the payload.
local LOOKUP_OVERHEAD, ISSUE_OVERHEAD, SAMPLE_OVERHEAD, VALUE_OVERHEAD = 80, 2200, 140, 64
local DIMENSION_OVERHEAD = 260
local MAX_LOOKUP = 16000 -- characters of batch ids: over 1,000 batches
local MAX_SKETCH, MAX_RECENT, MAX_VALUES = 2048, 5, 100
local CHUNK = 1000 -- unpack fails at 8,000 values

local limit, segment_bytes, segment_ms = take_number(), take_number(), take_number()
local signal, digest, need, size = take(), take(), take_number(), take_number()
local items, received, data, lookups, rows = take(), take(), take(), take(), take()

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

local function index_lookups()
  -- No field name here is HASH bytes long, so none can collide with a hashed id.
  if not started then call('HSET', lookup, 'started', now, 'filled', 0) end
  local grown = 0
  for first = 1, #lookups, HASH * CHUNK do
    local fields, updates = {}, {}
    for at = first, math.min(first + HASH * CHUNK - 1, #lookups), HASH do
      fields[#fields + 1] = lookups:sub(at, at + HASH - 1)
    end
    for i, known in ipairs(call('HMGET', lookup, unpack(fields))) do
      if not known or #known < MAX_LOOKUP then
        updates[#updates + 1] = fields[i]
        updates[#updates + 1] = known and known .. ' ' .. id or id
        grown = grown + #id + (known and 4 or LOOKUP_OVERHEAD)
      end
    end
    if #updates > 0 then call('HSET', lookup, unpack(updates)) end
  end
  call('HINCRBY', lookup, 'filled', size + grown)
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

-- Lua's own < on strings follows the server's locale.
local function precedes(a, b)
  for i = 1, #a do
    if a:byte(i) ~= b:byte(i) then return a:byte(i) < b:byte(i) end
  end
  return false
end

-- A sketch is the smallest hashes of an issue's workers, sorted and packed.
local function add_to_sketch(sketch, hashes)
  for at = 1, #hashes, HASH do
    local hash = struct.unpack('>I8', hashes, at)
    local low, high = 0, #sketch / HASH
    while low < high do
      local middle = math.floor((low + high) / 2)
      if struct.unpack('>I8', sketch, middle * HASH + 1) < hash then
        low = middle + 1
      else
        high = middle
      end
    end
    local packed, cut = hashes:sub(at, at + HASH - 1), low * HASH
    if low < MAX_SKETCH and sketch:sub(cut + 1, cut + HASH) ~= packed then
      sketch = sketch:sub(1, cut) .. packed .. sketch:sub(cut + 1, (MAX_SKETCH - 1) * HASH)
    end
  end
  return sketch
end

local function add_samples(key)
  local grown = 0
  for _ = 1, take_number() do
    local time, sample = take(), take()
    grown = grown + call('ZADD', key, time, sample) * (#sample + SAMPLE_OVERHEAD)
  end
  for _ = MAX_RECENT + 1, call('ZCARD', key) do
    grown = grown - #call('ZPOPMIN', key)[1] - SAMPLE_OVERHEAD
  end
  return grown
end

local function add_breakdowns(issue)
  local grown = 0
  for _ = 1, take_number() do
    local dimension, value, count = take(), take(), take_number()
    local key = issue .. ':by:' .. dimension
    if call('HINCRBY', issue, 'by:' .. dimension, count) == count then
      grown = grown + DIMENSION_OVERHEAD
    end
    if not call('ZSCORE', key, value) then
      -- The rarest value makes way, so that a culprit which appears late still gets in.
      if call('ZCARD', key) >= MAX_VALUES then
        grown = grown - #call('ZPOPMIN', key)[1] - VALUE_OVERHEAD
      end
      grown = grown + #value + VALUE_OVERHEAD
    end
    call('ZINCRBY', key, count, value)
  end
  return grown
end

local function count_issue()
  local issue_id, service, count, first, last = take(), take(), take(), take(), take()
  local rank, head, best, workers = take(), take(), take(), take()
  local issue, timeline = prefix .. 'issue:' .. issue_id, prefix .. 'issues:timeline'
  local old_first, old_last, old_rank, old_sketch =
    unpack(call('HMGET', issue, 'first', 'last', 'rank', 'workers'))
  local grown = old_first and 0 or ISSUE_OVERHEAD

  call('ZADD', prefix .. 'issues:touched', now, issue_id)
  call('HINCRBY', issue, 'count', count)
  if not old_first or tonumber(first) < tonumber(old_first) then
    call('HSET', issue, 'first', first, 'service', service)
  end
  if not old_last or tonumber(last) > tonumber(old_last) then
    if old_last then call('ZREM', timeline, issue_rows(issue_id, service, old_last)) end
    local in_all, in_service = issue_rows(issue_id, service, last)
    call('ZADD', timeline, 0, in_all, 0, in_service)
    call('HSET', issue, 'last', last)
  end
  if not old_rank or precedes(rank, old_rank) then
    grown = grown + #head + #best - call('HSTRLEN', issue, 'head') - call('HSTRLEN', issue, 'best')
    call('HSET', issue, 'rank', rank, 'head', head, 'best', best)
  end
  local sketch = add_to_sketch(old_sketch or '', workers)
  if sketch ~= old_sketch then
    call('HSET', issue, 'workers', sketch)
    grown = grown + #sketch - #(old_sketch or '')
  end
  grown = grown + add_samples(issue .. ':recent')
  grown = grown + add_breakdowns(issue)
  call('HINCRBY', issue, 'bytes', grown)
  charge(grown, 'issue_bytes')
end

-- Redis does not roll back, and the batch is stored by now: a damaged key must not fail the call.
local intact = pcall(function()
  for _ = 1, take_number() do count_issue() end
  note_fleet()
end)
intact = pcall(index_lookups) and intact
intact = pcall(index_rows) and intact
if not intact then call('HINCRBY', state, 'index_errors', 1) end
return 'added'
