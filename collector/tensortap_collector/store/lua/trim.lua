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

local function is_earlier(a, b)
  local a_ms, a_sequence = parse_stream_id(a)
  local b_ms, b_sequence = parse_stream_id(b)
  return a_ms < b_ms or (a_ms == b_ms and a_sequence < b_sequence)
end

local function oldest_batch(signal)
  local entry = call('XRANGE', prefix .. 'catalog:' .. signal, '-', '+', 'COUNT', 1)[1]
  if not entry then return nil end
  local batch = as_table(entry[2])
  batch.id, batch.signal = entry[1], signal
  return batch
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
      export_progress[signal][name] = {read = read, pending = pending and pending[1], drops = drops}
    end
  end
  return export_progress[signal]
end

local function is_awaited(batch)
  for _, reader in pairs(readers_of(batch.signal)) do
    local unsent = is_earlier(reader.read, batch.id) or reader.pending == batch.id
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

-- Returns the signal's next batch.
local function remove_batch(batch)
  local signal, rows = batch.signal, batch.rows
  for name, reader in pairs(readers_of(signal)) do
    if is_earlier(reader.read, batch.id) or dequeue(signal, name, batch.id) then
      call('HINCRBY', export_key(signal, name), 'dropped', batch.items)
    end
  end
  local ms, sequence = parse_stream_id(batch.id)
  local after = string.format('%d-%d', ms, sequence + 1)
  call('XTRIM', stream_key(signal), 'MINID', after)
  call('XTRIM', prefix .. 'catalog:' .. signal, 'MINID', after)
  call('HDEL', prefix .. 'seen', batch.digest)
  for at = 1, #rows, ROW_SIZE do
    call('ZREM', prefix .. 'timeline:' .. signal, rows:sub(at, at + ROW_SIZE - 1) .. batch.id)
  end
  call('HINCRBY', state, 'trimmed:' .. signal, batch.items)
  if ms > counter('trimmed_ms') then call('HSET', state, 'trimmed_ms', ms) end
  charge(-batch.size)
  work_left = work_left - 10 - #rows / ROW_SIZE

  local following = oldest_batch(signal)
  local keep_from = following and following.segment
    or call('HINCRBY', state, 'segment:' .. signal, 1)
  release_segments(signal, tonumber(keep_from))
  return following
end

-- Oldest first across the signals. One that a destination holds back does not stop the others.
local function trim_batches(before_ms, target_bytes)
  local heads = {}
  for _, signal in ipairs(SIGNALS) do heads[signal] = oldest_batch(signal) end
  while work_left > 0 do
    local batch
    for _, head in pairs(heads) do
      if not batch or is_earlier(head.id, batch.id) then batch = head end
    end
    if not batch then return end
    if counter('bytes') <= target_bytes and parse_stream_id(batch.id) >= before_ms then return end
    heads[batch.signal] = not is_awaited(batch) and remove_batch(batch) or nil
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
