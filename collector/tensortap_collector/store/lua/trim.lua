#!lua flags=allow-oom
-- Removes what is past the retention. Returns 1 when it stopped early and should run again.

--include failure_window
--include issue_changed
--include outbox
--include parking
--include sketch

local target, max_age = take_number(), take_number()
local issue_bytes, issue_age, max_issues = take_number(), take_number(), take_number()
local fleet_bytes, failure_window, failure_bytes = take_number(), take_number(), take_number()

local now = now_ms()
local work = 2000 -- roughly in Redis commands

local function parse(id)
  local ms, sequence = id:match('(%d+)-(%d+)')
  return tonumber(ms), tonumber(sequence)
end

local function earlier(a, b)
  local a_ms, a_sequence = parse(a)
  local b_ms, b_sequence = parse(b)
  return a_ms < b_ms or (a_ms == b_ms and a_sequence < b_sequence)
end

local function least_recent(key)
  local member, time = unpack(call('ZRANGE', key, 0, 0, 'WITHSCORES'))
  return member, tonumber(time)
end

-- In a sketch, so that an issue counts once however many shards evict their parts of it.
local function note_evicted(id)
  local key, digest = prefix .. 'issues:evicted', redis.sha1hex(id)
  -- 52 bits, as worker_sketch.py expects.
  local hash = struct.pack('>I4I4', tonumber(digest:sub(1, 5), 16), tonumber(digest:sub(6, 13), 16))
  local old = call('GET', key) or ''
  local sketch = add_to_sketch(old, hash)
  if sketch ~= old then call('SET', key, sketch) end
  charge(#sketch - #old)
end

local function trim_issues()
  local touched, singles = prefix .. 'issues:touched', prefix .. 'issues:singles'
  while work > 0 do
    local id, time = least_recent(touched)
    if not id then return end
    if now - time <= issue_age then
      if call('ZCARD', touched) <= max_issues and counter('issue_bytes') <= issue_bytes then
        return
      end
      -- A flood of errors that never repeat displaces its own kind, not the established issues.
      if call('ZCARD', singles) > call('ZCARD', touched) / 2 then id = least_recent(singles) end
      local count = call('HGET', prefix .. 'issue:' .. id, 'count')
      if count then
        note_evicted(id)
        call('HINCRBY', state, 'occurrences_evicted', count)
      end
    end
    local issue = prefix .. 'issue:' .. id
    local service, last, size = unpack(call('HMGET', issue, 'service', 'last', 'bytes'))
    if last then call('ZREM', prefix .. 'issues:timeline', issue_rows(id, service, last)) end
    for _, field in ipairs(call('HKEYS', issue)) do
      if field:sub(1, 3) == 'by:' then call('UNLINK', issue .. ':' .. field) end
    end
    call('UNLINK', issue, issue .. ':recent', issue .. ':inherited')
    for _, index in ipairs({touched, singles, prefix .. 'issues:news'}) do
      call('ZREM', index, id)
    end
    note_change(id)
    charge(-(size or 0), 'issue_bytes')
    work = work - 20
  end
end

-- Those that have been due for so long are for a webhook that no collector names any more.
local function trim_notices()
  local dropped = call('ZREMRANGEBYSCORE', outbox, '-inf', now - max_age)
  if dropped > 0 then call('HINCRBY', state, 'notices_dropped', dropped) end
  charge(-dropped * NOTICE_SIZE, 'issue_bytes')
end

local function trim_parked()
  if counter('parked_bytes') == 0 then return end
  local before = '(' .. parked_member(math.max(0, now - max_age), '')
  for _, queue in ipairs(queues('', '')) do
    local signal, name = unpack(queue)
    local key = parked_key(signal, name)
    while work > 0 do
      local member = call('ZRANGE', key, '-', before, 'BYLEX', 'LIMIT', 0, 1)[1]
      if not member then break end
      unpark(signal, name, member, false)
      work = work - 10
    end
  end
end

local function trim_fleet()
  while work > 0 do
    local worker, worker_time = least_recent(prefix .. 'workers')
    local model, model_time = least_recent(prefix .. 'models')
    local time = math.min(worker_time or math.huge, model_time or math.huge)
    if not (worker or model) then return end
    if now - time <= max_age and counter('fleet_bytes') <= fleet_bytes then return end
    if time == model_time then
      call('ZREM', prefix .. 'models', model)
      charge(-(#model + FLEET_OVERHEAD), 'fleet_bytes')
    else
      local record = call('HSTRLEN', prefix .. 'workers:records', worker)
      call('HDEL', prefix .. 'workers:records', worker)
      call('ZREM', prefix .. 'workers', worker)
      charge(-(record + 2 * (#worker + FLEET_OVERHEAD)), 'fleet_bytes')
      local inventory = call('HSTRLEN', prefix .. 'workers:inventories', worker)
      if call('HDEL', prefix .. 'workers:inventories', worker) == 1 then
        charge(-(inventory + #worker + FLEET_OVERHEAD), 'fleet_bytes')
      end
    end
    work = work - 8
  end
end

local function oldest_batch(signal)
  local entry = call('XRANGE', prefix .. 'catalog:' .. signal, '-', '+', 'COUNT', 1)[1]
  if not entry then return nil end
  local batch = as_table(entry[2])
  batch.id, batch.signal = entry[1], signal
  return batch
end

-- How far each destination has got. XINFO's own lag is wrong once entries have been trimmed.
local progress = {}
local function readers(signal)
  if not progress[signal] then
    progress[signal] = {}
    for name, read in pairs(destinations(signal)) do
      local pending = call('XPENDING', prefix .. 'batches:' .. signal, name, '-', '+', 1)[1]
      local drops = call('HGET', export_key(signal, name), 'drops') == '1'
      progress[signal][name] = {read = read, pending = pending and pending[1], drops = drops}
    end
  end
  return progress[signal]
end

local function is_awaited(batch)
  for _, reader in pairs(readers(batch.signal)) do
    local unsent = earlier(reader.read, batch.id) or reader.pending == batch.id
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
local function remove(batch)
  local signal = batch.signal
  local stream = prefix .. 'batches:' .. signal
  for name, reader in pairs(readers(signal)) do
    if earlier(reader.read, batch.id) or call('XACK', stream, name, batch.id) == 1 then
      call('HINCRBY', export_key(signal, name), 'dropped', batch.items)
    end
  end
  local ms, sequence = parse(batch.id)
  local after = string.format('%d-%d', ms, sequence + 1)
  call('XTRIM', stream, 'MINID', after)
  call('XTRIM', prefix .. 'catalog:' .. signal, 'MINID', after)
  call('HDEL', prefix .. 'seen', batch.digest)
  for at = 1, #batch.rows, ROW do
    call('ZREM', prefix .. 'timeline:' .. signal, batch.rows:sub(at, at + ROW - 1) .. batch.id)
  end
  call('HINCRBY', state, 'trimmed:' .. signal, batch.items)
  charge(-batch.size)
  work = work - 10 - #batch.rows / ROW

  local following = oldest_batch(signal)
  local keep_from = following and following.segment
    or call('HINCRBY', state, 'segment:' .. signal, 1)
  release_segments(signal, tonumber(keep_from))
  return following
end

-- Oldest first across the signals. One that a destination holds back does not stop the others.
local function trim_batches()
  local heads = {}
  for _, signal in ipairs(SIGNALS) do heads[signal] = oldest_batch(signal) end
  while work > 0 do
    local batch
    for _, head in pairs(heads) do
      if not batch or earlier(head.id, batch.id) then batch = head end
    end
    if not batch or (counter('bytes') <= target and now - parse(batch.id) <= max_age) then
      return
    end
    heads[batch.signal] = not is_awaited(batch) and remove(batch) or nil
  end
end

age_claims(failure_window, failure_bytes)
trim_notices()
trim_issues()
trim_parked()
trim_fleet()
trim_batches()
return work <= 0 and 1 or 0
