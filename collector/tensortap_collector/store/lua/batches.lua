-- Batches: adding them with all that they bring, and the indexes that lead back to them.
--
-- A lookup segment is a hash from hashed ids to what they lead to. It serves a run of batches, and
-- is freed with the last of them.

local LOOKUP_OVERHEAD = 80 -- an estimate of what Redis spends beside the payload
local MAX_LOOKUP = 16000 -- characters in one field; an id's earlier entries move to numbered ones
local LOOKUPS_AT_ONCE = 1000 -- unpack fails at 8,000 values

local function segment_key(signal, number) return prefix .. 'lookup:' .. signal .. ':' .. number end

-- The number of the segment to add to, which is a new one if the last is too old or too full.
local function current_segment(signal, limits, now)
  local number = counter('segment:' .. signal)
  local started, filled = unpack(call('HMGET', segment_key(signal, number), 'started', 'filled'))
  if started and (now - started > limits.segment_ms or tonumber(filled) > limits.segment_bytes) then
    return call('HINCRBY', state, 'segment:' .. signal, 1), true
  end
  return number, not started
end

local function set_aside(segment, hash, entries)
  local number = 1
  while call('HSETNX', segment, hash .. number, entries) == 0 do number = number + 1 end
end

-- Appends the entry to what each hashed id leads to. Returns the bytes that this takes.
local function add_lookups(segment, hashes, entry)
  local grown = 0
  for first = 1, #hashes, HASH_SIZE * LOOKUPS_AT_ONCE do
    local fields, updates, count = {}, {}, 0
    for at = first, math.min(first + HASH_SIZE * LOOKUPS_AT_ONCE - 1, #hashes), HASH_SIZE do
      count = count + 1
      fields[count] = hashes:sub(at, at + HASH_SIZE - 1)
    end
    for i, known in ipairs(call('HMGET', segment, unpack(fields))) do
      if known and #known >= MAX_LOOKUP then
        set_aside(segment, fields[i], known)
        known = nil
      end
      updates[2 * i - 1] = fields[i]
      updates[2 * i] = known and known .. ' ' .. entry or entry
      grown = grown + #entry + (known and 4 or LOOKUP_OVERHEAD)
    end
    call('HSET', segment, unpack(updates))
  end
  return grown
end

-- The segment fills by what the batches' lookups take, and by `size`, which is their own.
local function index_traces(segment, batches, size)
  local grown = 0
  for _, batch in ipairs(batches) do
    grown = grown + add_lookups(segment, batch.trace_hashes, batch.id)
  end
  call('HINCRBY', segment, 'filled', size + grown)
  call('HINCRBY', segment, 'bytes', grown)
  charge(grown)
end

local function add_to_timeline(signal, rows, id)
  for at = 1, #rows, ROW_SIZE do
    call('ZADD', prefix .. 'timeline:' .. signal, 0, rows:sub(at, at + ROW_SIZE - 1) .. id)
  end
end

-- The places, from 0, of the batches that are stored already.
local function find_repeats(batches)
  local digests, places = {}, {}
  for i, batch in ipairs(batches) do digests[i] = batch.digest end
  for i, seen in ipairs(call('HMGET', prefix .. 'seen', unpack(digests))) do
    if seen then places[#places + 1] = i - 1 end
  end
  return places
end

-- Appends all the batches and applies their updates, which ingest.py builds, or adds nothing.
-- No two may be equal. A batch's `size` is what it takes, and `need` is what all may take with
-- their updates. Returns 'full', or 'repeat' and the repeats' places, or 'added' and the error of
-- any update that failed.
-- script: writes
local function add_batches(signal, batches, need, has_errors, issues, requests, fleet,
                           series_fields, series_rows, limits)
  local repeats = find_repeats(batches)
  if repeats[1] then
    call('HINCRBY', state, 'repeats', #repeats)
    return {'repeat', unpack(repeats)}
  end
  local max_bytes = has_errors and limits.max_bytes_for_errors or limits.max_bytes
  if counter('bytes') + need > max_bytes then return {'full'} end

  local now = now_ms()
  local number, is_new = current_segment(signal, limits, now)
  local segment = segment_key(signal, number)
  -- None of a segment's own fields has a name as long as a hash, so none can collide with one.
  if is_new then call('HSET', segment, 'started', now, 'filled', 0) end

  local items, size = 0, 0
  for _, batch in ipairs(batches) do
    batch.id = call('XADD', stream_key(signal), '*',
      'items', batch.items, 'received', batch.received, 'data', batch.data)
    call('XADD', prefix .. 'catalog:' .. signal, batch.id, 'items', batch.items,
      'size', batch.size, 'digest', batch.digest, 'segment', number, 'rows', batch.rows)
    call('HSET', prefix .. 'seen', batch.digest, '1')
    items, size = items + batch.items, size + batch.size
  end
  call('HINCRBY', state, 'stored:' .. signal, items)
  charge(size)

  -- Redis does not roll back, and they are stored by now: a damaged key must not fail the call.
  local failure
  local function try(update, ...)
    local succeeded, problem = pcall(update, ...)
    if not succeeded then failure = type(problem) == 'table' and problem.err or problem end
  end
  if issues then for _, issue in ipairs(issues) do try(count_issue, issue, now) end end
  if requests then try(add_request_records, requests, limits.requests, now) end
  try(record_fleet, fleet, now)
  try(index_traces, segment, batches, size)
  for _, batch in ipairs(batches) do try(add_to_timeline, signal, batch.rows, batch.id) end
  if #series_fields > 0 then
    try(count_series, series_fields, series_rows, limits.series_bytes, now)
  end
  if failure then call('HINCRBY', state, 'index_errors', #batches) end
  return {'added', failure}
end

-- What a hashed id leads to, such as a trace's batches, in space-separated strings.
-- script: no-writes
local function find_lookups(signal, hash)
  local found = {}
  for number = counter('oldest_segment:' .. signal), counter('segment:' .. signal) do
    local segment, part = segment_key(signal, number), 0
    local entries = call('HGET', segment, hash)
    while entries do
      found[#found + 1], part = entries, part + 1
      entries = call('HGET', segment, hash .. part)
    end
  end
  return found
end

-- The time, and the arrivals of the oldest batch held and of the newest that was trimmed, or 0.
-- script: no-writes
local function read_window()
  local oldest
  for _, signal in ipairs(SIGNALS) do
    local entry = call('XRANGE', prefix .. 'catalog:' .. signal, '-', '+', 'COUNT', 1)[1]
    if entry then oldest = math.min(oldest or math.huge, tonumber(entry[1]:match('%d+'))) end
  end
  return {now_ms(), oldest or 0, counter('trimmed_ms')}
end

-- How many log records were ever stored and trimmed, and catalog entries: the next ones after an
-- id, or without one the newest.
-- script: no-writes
local function read_log_catalog(after, count)
  local catalog = prefix .. 'catalog:logs'
  local entries = after and call('XRANGE', catalog, '(' .. after, '+', 'COUNT', count)
    or call('XREVRANGE', catalog, '+', '-', 'COUNT', count)
  for i, entry in ipairs(entries) do
    local fields = as_table(entry[2])
    entries[i] = {entry[1], tonumber(fields.items), fields.rows}
  end
  return {counter('stored:logs'), counter('trimmed:logs'), entries}
end
