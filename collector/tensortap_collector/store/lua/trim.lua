-- Retention: removes what is too old, or over its share of the bytes.

-- What one call may still do, roughly in Redis commands, so that ingest gets its turn in between.
local work_left = 2000

local function trim_parked(before_ms)
  if counter('parked_bytes') == 0 then return end
  local before = '(' .. parked_member(math.max(0, before_ms), '')
  for _, queue in ipairs(export_queues()) do
    local key = parked_key(queue.signal, queue.name)
    while work_left > 0 do
      local member = call('ZRANGE', key, '-', before, 'BYLEX', 'LIMIT', 0, 1)[1]
      if not member then break end
      unpark(queue.signal, queue.name, member, false)
      work_left = work_left - 10
    end
  end
end

local function trim_fleet(before_ms, max_bytes)
  while work_left > 0 do
    local worker, worker_time = least_recent(prefix .. 'workers')
    local model, model_time = least_recent(prefix .. 'models')
    if not (worker or model) then return end
    local time = math.min(worker_time or math.huge, model_time or math.huge)
    if time >= before_ms and counter('fleet_bytes') <= max_bytes then return end
    if time == model_time then remove_model(model) else remove_worker(worker) end
    work_left = work_left - 8
  end
end

-- Batches -----------------------------------------------------------------------------------------

local function parse_stream_id(id)
  local ms, sequence = id:match('(%d+)-(%d+)')
  return tonumber(ms), tonumber(sequence)
end

local function position_of(id)
  local ms, sequence = parse_stream_id(id)
  return {id = id, ms = ms, sequence = sequence}
end

local function is_earlier(a, b)
  return a.ms < b.ms or (a.ms == b.ms and a.sequence < b.sequence)
end

-- Reads a signal's catalog from its start, in pages that grow, since most calls trim nothing.
local function catalog_reader(signal)
  local page, at, count = {}, 0, 1
  return function()
    if at == #page then
      local start = page[at] and '(' .. page[at][1] or '-'
      page, at = call('XRANGE', prefix .. 'catalog:' .. signal, start, '+', 'COUNT', count), 0
      count = math.min(2 * count, 32)
    end
    at = at + 1
    if not page[at] then return nil end
    local batch = as_table(page[at][2])
    batch.id, batch.signal = page[at][1], signal
    batch.ms, batch.sequence = parse_stream_id(batch.id)
    return batch
  end
end

local UNNAMED_MS = 15000

-- How far each destination has got. XINFO's own lag is wrong once entries have been trimmed.
local export_progress = {}
local function readers_of(signal)
  if not export_progress[signal] then
    export_progress[signal] = {}
    for name, read in pairs(destinations(signal)) do
      local pending = call('XPENDING', stream_key(signal), name, '-', '+', 1)[1]
      local drops, renewed = unpack(call('HMGET', export_key(signal, name), 'drops', 'renewed'))
      -- Nobody moves the backlog of a destination that has been removed from the settings.
      drops = drops == '1' or counter('clock') - (renewed or 0) > UNNAMED_MS
      export_progress[signal][name] = {
        read = position_of(read), pending = pending and position_of(pending[1]), drops = drops,
      }
    end
  end
  return export_progress[signal]
end

local function may_be_pending(reader, batch)
  return reader.pending and not is_earlier(batch, reader.pending)
end

local function is_awaited(batch)
  for _, reader in pairs(readers_of(batch.signal)) do
    local unsent = is_earlier(reader.read, batch) or reader.pending and reader.pending.id == batch.id
    if unsent and not reader.drops then return true end
  end
  return false
end

local function release_segments(signal, keep_from)
  local oldest = counter('oldest_segment:' .. signal)
  if oldest >= keep_from then return end
  for number = oldest, keep_from - 1 do
    charge(-(call('HGET', segment_key(signal, number), 'bytes') or 0))
    call('UNLINK', segment_key(signal, number))
  end
  call('HSET', state, 'oldest_segment:' .. signal, keep_from)
end

-- Undoes all that a batch has of its own, but for its entries in the streams.
local function unindex_batch(batch)
  local signal, rows = batch.signal, batch.rows
  for name, reader in pairs(readers_of(signal)) do
    if is_earlier(reader.read, batch)
      or may_be_pending(reader, batch) and dequeue(signal, name, batch.id) then
      call('HINCRBY', export_key(signal, name), 'dropped', batch.items)
    end
  end
  call('HDEL', prefix .. 'seen', batch.digest)
  for at = 1, #rows, ROW_SIZE do
    call('ZREM', prefix .. 'timeline:' .. signal, rows:sub(at, at + ROW_SIZE - 1) .. batch.id)
  end
  work_left = work_left - 4 - #rows / ROW_SIZE
end

-- Removes a run of a signal's oldest batches from the streams and the totals.
local function remove_run(signal, run)
  local after = string.format('%d-%d', run.last.ms, run.last.sequence + 1)
  call('XTRIM', stream_key(signal), 'MINID', after)
  call('XTRIM', prefix .. 'catalog:' .. signal, 'MINID', after)
  call('HINCRBY', state, 'trimmed:' .. signal, run.items)
  if run.last.ms > counter('trimmed_ms') then call('HSET', state, 'trimmed_ms', run.last.ms) end
  charge(-run.size)
end

-- Oldest first across the signals. One that a destination holds back does not stop the others.
local function trim_batches(before_ms, target_bytes)
  local readers, heads, runs = {}, {}, {}
  for _, signal in ipairs(SIGNALS) do
    readers[signal], runs[signal] = catalog_reader(signal), {items = 0, size = 0}
    heads[signal] = readers[signal]()
  end
  local used, freed = counter('bytes'), 0
  while work_left > 0 do
    local batch
    for _, head in pairs(heads) do
      if not batch or is_earlier(head, batch) then batch = head end
    end
    if not batch or used - freed <= target_bytes and batch.ms >= before_ms then break end
    local signal, following = batch.signal, nil
    if not is_awaited(batch) then
      unindex_batch(batch)
      local run = runs[signal]
      following, freed = readers[signal](), freed + batch.size
      if not run.last or not following or following.segment ~= batch.segment then
        local keep_from = following and following.segment
          or call('HINCRBY', state, 'segment:' .. signal, 1)
        release_segments(signal, tonumber(keep_from))
        used = counter('bytes')
      end
      run.last, run.items, run.size = batch, run.items + batch.items, run.size + batch.size
    end
    heads[signal] = following
  end
  for signal, run in pairs(runs) do
    if run.last then remove_run(signal, run) end
  end
end

-- The scripts, which return 1 when they stopped early and should run again ------------------------

-- script: allow-oom
local function trim_shard(target_bytes, max_age_ms, dedup_limits, fleet_bytes, request_limits)
  local now = now_ms()
  local before_ms = now - max_age_ms
  age_dedup_keys(dedup_limits)
  drop_webhook_jobs(before_ms) -- those are for a webhook that no collector names any more
  trim_parked(before_ms)
  trim_fleet(before_ms, fleet_bytes)
  trim_request_records(request_limits, target_bytes, now)
  trim_batches(before_ms, target_bytes)
  return work_left <= 0 and 1 or 0
end

-- Removes the least recent members of an index while they are older than `max_age_ms`, or while
-- the share is over `max_bytes` and they are older than `spare_ms`.
local function trim_least_recent(index, share, limits, remove)
  local now = now_ms()
  while work_left > 0 do
    local member, time = least_recent(index)
    if not member then return end
    local crowded = counter(share) > limits.max_bytes and now - time >= limits.spare_ms
    if now - time <= limits.max_age_ms and not crowded then return end
    call('ZREM', index, member)
    charge(-remove(member), share)
    work_left = work_left - 4
  end
end

-- Trims ended processes by each of `process_limits` in turn, and each cache by its own.
-- script: allow-oom
local function trim_heartbeats(process_limits, cache_limits)
  for _, limits in ipairs(process_limits) do
    trim_least_recent(prefix .. 'beats:ended', 'beat_bytes', limits, remove_process)
  end
  for cache, limits in pairs(cache_limits) do
    local function remove(field) return remove_cache_entry(cache, field) end
    trim_least_recent(prefix .. cache .. ':used', cache .. '_bytes', limits, remove)
  end
  return work_left <= 0 and 1 or 0
end
