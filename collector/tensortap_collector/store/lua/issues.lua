-- Issues: counting occurrences, dedup keys, statuses, reading, eviction and the webhooks' queue.
-- Each shard holds its own part of an issue, and issue_parts.py merges them.
-- Occurrences' times are microseconds, and arrive as strings so that they are stored exactly.

-- Estimates of what Redis spends beside the payload.
local ISSUE_OVERHEAD, STUB_OVERHEAD, SAMPLE_OVERHEAD = 1800, 400, 140

-- The issues whose part in this shard has begun or regressed, until webhooks have been told.
local issue_feed = prefix .. 'issues:news'

local function issue_key(id) return prefix .. 'issue:' .. id end

-- An issue's members in issues:timeline: among all issues, and among its service's.
local function timeline_members(id, service, last_seen)
  local position = struct.pack(UINT64, tonumber(last_seen)) .. id
  return EVERYTHING .. position, service .. position
end

-- Tells collectors' search indexes that an issue's head or status has changed, or that it has gone.
-- A reader that is more changes behind than there are issues does better to read those.
local function log_change(id)
  local log, issues = prefix .. 'issues:changes', call('ZCARD', prefix .. 'issues:touched')
  if issues == 0 then
    call('DEL', log)
  else
    call('XADD', log, 'MAXLEN', '~', issues, '*', 'id', id)
  end
end

-- Lets a shard hold the status of an issue of which it has no occurrence. Returns the issue's key.
local function ensure_issue(id)
  local issue = issue_key(id)
  if call('ZADD', prefix .. 'issues:touched', 'NX', now_ms(), id) == 1 then
    call('HINCRBY', issue, 'bytes', STUB_OVERHEAD)
    charge(STUB_OVERHEAD, 'issue_bytes')
  end
  return issue
end

-- When the issue was last resolved, or 0. An earlier version kept that only while the status stood.
local function resolve_time(issue)
  local time, status, status_at = unpack(call('HMGET', issue, 'resolved_at', 'status', 'status_at'))
  return status == 'resolved' and status_at or time or '0'
end

-- Counting ----------------------------------------------------------------------------------------

-- A sketch counts distinct things by their smallest hashes, sorted and packed, as `hashes` are.
local function add_to_sketch(sketch, hashes)
  local pieces, copied, low, previous = {}, 0, 0, nil
  for at = 1, #hashes, UINT64_SIZE do
    local hash, high = struct.unpack(UINT64, hashes, at), #sketch / UINT64_SIZE
    while low < high do
      local middle = math.floor((low + high) / 2)
      if struct.unpack(UINT64, sketch, middle * UINT64_SIZE + 1) < hash then
        low = middle + 1
      else
        high = middle
      end
    end
    if low >= MAX_SKETCH then break end -- the rest are larger still
    local packed, cut = hashes:sub(at, at + UINT64_SIZE - 1), low * UINT64_SIZE
    if packed ~= previous and packed ~= sketch:sub(cut + 1, cut + UINT64_SIZE) then
      pieces[#pieces + 1] = sketch:sub(copied + 1, cut) .. packed
      copied, previous = cut, packed
    end
  end
  if not previous then return sketch end
  pieces[#pieces + 1] = sketch:sub(copied + 1)
  return table.concat(pieces):sub(1, MAX_SKETCH * UINT64_SIZE)
end

-- Like the other `add_` functions that take an issue, it returns the bytes by which that has grown.
local function add_distinct(issue, field, hashes)
  if hashes == '' then return 0 end
  local old = call('HGET', issue, field) or ''
  local sketch = add_to_sketch(old, hashes)
  if sketch ~= old then call('HSET', issue, field, sketch) end
  return #sketch - #old
end

-- Lua's own < on strings follows the server's locale.
local function precedes(a, b)
  for i = 1, #a do
    if a:byte(i) ~= b:byte(i) then return a:byte(i) < b:byte(i) end
  end
  return false
end

local function add_samples(issue, samples, best)
  local key, grown = issue .. ':recent', 0
  for _, sample in ipairs(samples) do
    local data = sample.data or best
    grown = grown + call('ZADD', key, sample.time, data) * (#data + SAMPLE_OVERHEAD)
  end
  for _ = RECENT_SAMPLES + 1, call('ZCARD', key) do
    grown = grown - #call('ZPOPMIN', key)[1] - SAMPLE_OVERHEAD
  end
  return grown
end

-- Forgets the workers that have not had the issue for a day, and the stalest of too many.
local function forget_workers(key, now)
  local pairs_list, stale, grown = call('HGETALL', key), {}, 0
  for i = 1, #pairs_list, 2 do
    stale[#stale + 1] = {pairs_list[i], (struct.unpack(WORKER_SHARE, pairs_list[i + 1]))}
  end
  table.sort(stale, function(a, b) return a[2] < b[2] end)
  for i, entry in ipairs(stale) do
    if entry[2] > (now - 86400000) * 1000 and #stale - i < MAX_ISSUE_WORKERS then break end
    call('HDEL', key, entry[1])
    grown = grown - #entry[1] - WORKER_SHARE_SIZE - VALUE_OVERHEAD
  end
  return grown
end

-- What an earlier version stored of an issue's workers: their counts in its breakdown.
local function undated_shares(issue)
  local shares = call('ZRANGE', issue .. ':by:worker', 0, -1, 'WITHSCORES')
  for i = 1, #shares, 2 do
    local inherited = call('HGET', issue .. ':inherited', 'worker:' .. shares[i]) or 0
    shares[i + 1] = struct.pack(WORKER_SHARE, 0, shares[i + 1] - inherited, 0)
  end
  return shares
end

-- Each worker's latest time, count and fading weight, as issue_workers.py describes them.
local function add_workers(issue, shares, now)
  local key, grown = issue .. ':workers', 0
  local function insert(worker, share)
    local held = call('HLEN', key)
    if held == 0 then grown = grown + DIMENSION_OVERHEAD end
    if held % 1024 == 1023 then grown = grown + forget_workers(key, now) end
    call('HSET', key, worker, share)
    grown = grown + #worker + WORKER_SHARE_SIZE + VALUE_OVERHEAD
  end
  if call('EXISTS', key) == 0 then
    for worker, share in pairs(as_table(undated_shares(issue))) do insert(worker, share) end
  end
  for worker, share in pairs(shares) do
    local old = call('HGET', key, worker)
    if old then
      local old_time, old_total, old_weight = struct.unpack(WORKER_SHARE, old)
      local time, total, weight = struct.unpack(WORKER_SHARE, share)
      local last = math.max(time, old_time)
      weight = weight * math.exp((time - last) / FADING)
        + old_weight * math.exp((old_time - last) / FADING)
      call('HSET', key, worker, struct.pack(WORKER_SHARE, last, total + old_total, weight))
    else
      insert(worker, share)
    end
  end
  return grown
end

-- A trend is packed buckets in order of time. Nearly always, the last one is the one to add to.
local function add_to_trend(trend, bucket, count)
  local cut = #trend
  while cut > 0 and struct.unpack(BUCKET, trend, cut - BUCKET_SIZE + 1) > bucket do
    cut = cut - BUCKET_SIZE
  end
  local later = trend:sub(cut + 1)
  if cut > 0 then
    local known, sum = struct.unpack(BUCKET, trend, cut - BUCKET_SIZE + 1)
    if known == bucket then cut, count = cut - BUCKET_SIZE, count + sum end
  end
  return trend:sub(1, cut) .. struct.pack(BUCKET, bucket, count) .. later
end

local function add_trends(issue, minutes, now)
  local grown, this_minute = 0, math.floor(now / 60000)
  for _, scale in ipairs(TRENDS) do
    local field, minutes_a_bucket, length = unpack(scale)
    local old = call('HGET', issue, field) or ''
    local trend, oldest = old, math.floor(this_minute / minutes_a_bucket) - length + 1
    for at = 1, #minutes, BUCKET_SIZE do
      local minute, count = struct.unpack(BUCKET, minutes, at)
      local bucket = math.floor(math.min(minute, this_minute) / minutes_a_bucket)
      if bucket >= oldest then trend = add_to_trend(trend, bucket, count) end
    end
    if trend ~= old then
      trend = trend:sub(-length * BUCKET_SIZE)
      call('HSET', issue, field, trend)
      grown = grown + #trend - #old
    end
  end
  return grown
end

-- Adds one batch's occurrences of an issue, as ingest.py's `_issue_update` describes them.
local function count_issue(update, now)
  local id, count, last = update.id, update.count, update.last_seen
  local issue, timeline = issue_key(id), prefix .. 'issues:timeline'
  local old_first, old_last, old_rank, status, status_at, regressed = unpack(
    call('HMGET', issue, 'first', 'last', 'rank', 'status', 'status_at', 'regressed'))
  local grown = old_first and 0 or ISSUE_OVERHEAD
  grown = grown + add_workers(issue, update.worker_shares, now) -- It may read the breakdowns.
  grown = grown + add_breakdowns(issue, update, now * 1000, tonumber(resolve_time(issue)))

  call('ZADD', prefix .. 'issues:touched', now, id)
  if old_first or status then
    call('ZREM', prefix .. 'issues:singles', id)
  else
    call('ZADD', prefix .. 'issues:singles', now, id)
  end
  local is_new = call('HINCRBY', issue, 'count', count) == tonumber(count)
  if count ~= '0' then
    -- By the occurrence's own time, so that a late replay reopens nothing.
    local is_back = status == 'resolved' and not regressed and tonumber(last) > tonumber(status_at)
    if is_back then
      call('HSET', issue, 'regressed', 1)
      log_change(id)
    end
    if is_new and old_first then log_change(id) end -- until now it had no count to be listed by
    if is_new or is_back then call('ZADD', issue_feed, now, id) end
  end
  if not old_first or tonumber(update.first_seen) < tonumber(old_first) then
    call('HSET', issue, 'first', update.first_seen, 'service', update.service)
  end
  if not old_last or tonumber(last) > tonumber(old_last) then
    if old_last then call('ZREM', timeline, timeline_members(id, update.service, old_last)) end
    local in_all, in_service = timeline_members(id, update.service, last)
    call('ZADD', timeline, 0, in_all, 0, in_service)
    call('HSET', issue, 'last', last)
  end
  if not old_rank or precedes(update.rank, old_rank) then
    grown = grown + #update.head - call('HSTRLEN', issue, 'head')
    grown = grown + #update.best - call('HSTRLEN', issue, 'best')
    call('HSET', issue, 'rank', update.rank, 'head', update.head, 'best', update.best)
    log_change(id)
  end
  grown = grown + add_distinct(issue, 'workers', update.workers)
  grown = grown + add_distinct(issue, 'requests', update.requests)
  grown = grown + add_trends(issue, update.minutes, now)
  grown = grown + add_samples(issue, update.recent, update.best)
  call('HINCRBY', issue, 'bytes', grown)
  charge(grown, 'issue_bytes')
end

-- Dedup keys --------------------------------------------------------------------------------------

-- They live in two generations, so that forgetting one is a single command.
local dedup_keys, old_dedup_keys = prefix .. 'failures:new', prefix .. 'failures:old'

local function age_dedup_keys(limits)
  local now = now_ms()
  local age = now - counter('failures_since')
  if age <= limits.window_ms and counter('failure_bytes:new') <= limits.max_bytes / 2 then
    return
  end
  for _ = 1, age > 2 * limits.window_ms and 2 or 1 do
    charge(-counter('failure_bytes:old'))
    call('UNLINK', old_dedup_keys)
    if call('EXISTS', dedup_keys) == 1 then call('RENAME', dedup_keys, old_dedup_keys) end
    call('HSET', state, 'failure_bytes:old', counter('failure_bytes:new'), 'failure_bytes:new', 0)
  end
  call('HSET', state, 'failures_since', now)
end

local DEDUP_KEYS_AT_ONCE = 1000 -- unpack fails at 8,000 values

-- The keys that begin the next packed rows from byte `first` on, and what each generation has.
local function read_dedup_keys(rows, row_size, key_size, first)
  local keys, count = {}, 0
  for at = first, math.min(first + row_size * DEDUP_KEYS_AT_ONCE - 1, #rows), row_size do
    count = count + 1
    keys[count] = rows:sub(at, at + key_size - 1)
  end
  return keys, call('HMGET', dedup_keys, unpack(keys)), call('HMGET', old_dedup_keys, unpack(keys))
end

-- Decides how many of a batch's occurrences of each failure count, and answers a retry the same.
-- A key's record is the hash of the first issue to show it, then an entry for each batch and form.
-- Returns, for each failure whose key was known, its place from 0, that count and that hash.
-- script: allow-oom
local function deduplicate(batch, failures, limits)
  local max_entries, overhead = 64, 100
  age_dedup_keys(limits)
  local answers, grown, room = {}, 0, room_left()
  for first = 1, #failures, DEDUP_REQUEST_SIZE * DEDUP_KEYS_AT_ONCE do
    local keys, new, old = read_dedup_keys(failures, DEDUP_REQUEST_SIZE, 16, first)
    local written, updates, count = {}, {}, 0 -- a key comes once for each of its forms
    for i, key in ipairs(keys) do
      local start = first + (i - 1) * DEDUP_REQUEST_SIZE
      local _, form, issue, occurrences = struct.unpack(DEDUP_REQUEST, failures, start)
      local current = written[key] or new[i]
      local record = current or old[i] or issue
      local counted, in_form, granted = 0, occurrences, nil
      for at = HASH_SIZE + 1, #record, DEDUP_ENTRY_SIZE do
        local its_batch, its_form, its_count, its_grant = struct.unpack(DEDUP_ENTRY, record, at)
        counted = counted + its_grant
        if its_form == form then
          in_form = in_form + its_count
          if its_batch == batch then granted = its_grant end
        end
      end
      if not granted then
        granted = math.max(0, math.min(in_form - counted, occurrences))
        local size = #record + DEDUP_ENTRY_SIZE + overhead
        if #record < max_entries * DEDUP_ENTRY_SIZE and grown + size <= room then
          record = record .. struct.pack(DEDUP_ENTRY, batch, form, occurrences, granted)
          written[key], count = record, count + 2
          updates[count - 1] = key
          updates[count] = record
          grown = grown + #record - (current and #current or -overhead)
        end
      end
      if current or old[i] then
        local place = (start - 1) / DEDUP_REQUEST_SIZE
        answers[#answers + 1] = {place, granted, record:sub(1, HASH_SIZE)}
      end
    end
    if updates[1] then call('HSET', dedup_keys, unpack(updates)) end
  end
  charge(grown, 'failure_bytes:new')
  return answers
end

-- Decides how many of each worker's reports of a failure count, and answers a retry the same.
-- A key's record is its latest spell, then a tally for each worker; see shared_failures.py.
-- script: allow-oom
local function count_shared(batch, reports, limits)
  local max_workers, overhead = 1024, 100
  age_dedup_keys(limits)
  local grants, grown = {}, 0
  for start = 1, #reports, SHARED_REQUEST_SIZE do
    local key, worker, occurrences, first, last = struct.unpack(SHARED_REQUEST, reports, start)
    local current = call('HGET', dedup_keys, key)
    local record = current or call('HGET', old_dedup_keys, key)
      or struct.pack(SPELL, first, last, 0, 0)
    local began, ended, earlier, counted = struct.unpack(SPELL, record)
    local at, tally, granted = SPELL_SIZE + 1, 0, nil
    while at <= #record and record:sub(at, at + HASH_SIZE - 1) ~= worker do at = at + TALLY_SIZE end
    if at <= #record then
      local _, its_batch, its_tally, its_grant = struct.unpack(TALLY, record, at)
      tally, granted = its_tally, its_batch == batch and its_grant
    end
    if not granted then
      if first > ended + SPELL_PAUSE then began, earlier = first, counted end
      -- What it did not share of earlier spells is no credit, but a backlog may still report that.
      if first >= began - SPELL_PAUSE / 2 then tally = math.max(tally, earlier) end
      tally = tally + occurrences
      granted = math.max(tally - counted, 0)
      record = struct.pack(SPELL, began, math.max(ended, last), earlier, counted + granted)
        .. record:sub(SPELL_SIZE + 1, at - 1) .. struct.pack(TALLY, worker, batch, tally, granted)
        .. record:sub(at + TALLY_SIZE)
      local added = #record - (current and #current or -overhead)
      if #record <= SPELL_SIZE + max_workers * TALLY_SIZE and has_room(grown + added) then
        call('HSET', dedup_keys, key, record)
        grown = grown + added
      end
    end
    grants[#grants + 1] = granted
  end
  charge(grown, 'failure_bytes:new')
  return grants
end

-- Those of the packed record keys that a stored batch has brought.
-- script: no-writes
local function known_records(keys)
  local known = {}
  for first = 1, #keys, RECORD_KEY_SIZE * DEDUP_KEYS_AT_ONCE do
    local asked, new, old = read_dedup_keys(keys, RECORD_KEY_SIZE, RECORD_KEY_SIZE, first)
    for i, key in ipairs(asked) do
      if new[i] or old[i] then known[#known + 1] = key end
    end
  end
  return known
end

-- script: allow-oom
local function remember_records(keys, limits)
  local size, updates = 64, {}
  age_dedup_keys(limits)
  if not has_room(size * #keys / RECORD_KEY_SIZE) then return end
  for i = 1, #keys / RECORD_KEY_SIZE do
    updates[2 * i - 1] = keys:sub((i - 1) * RECORD_KEY_SIZE + 1, i * RECORD_KEY_SIZE)
    updates[2 * i] = '1'
  end
  charge(size * call('HSET', dedup_keys, unpack(updates)), 'failure_bytes:new')
end

-- Reading, statuses and eviction ------------------------------------------------------------------

-- Some fields of those of the issues that this shard has a part of.
-- script: no-writes
local function read_issues(ids, fields)
  local parts = {}
  for _, id in ipairs(ids) do
    local issue = issue_key(id)
    if call('EXISTS', issue) == 1 then
      parts[#parts + 1] = {id, call('HMGET', issue, unpack(fields))}
    end
  end
  return parts
end

-- This shard's samples of one issue: the best with its rank, and the recent ones.
-- script: no-writes
local function read_issue_samples(id)
  local rank, best = unpack(call('HMGET', issue_key(id), 'rank', 'best'))
  return rank and {rank, best, call('ZRANGE', issue_key(id) .. ':recent', 0, -1)} or nil
end

-- script: no-writes
local function read_issue_slices(id)
  return {resolve_time(issue_key(id)), packed_slices(issue_key(id))}
end

-- Workers and their shares: all that have had the issue since then, or `only` those of a list.
local function shares_of(id, since, only)
  local key, found = issue_key(id) .. ':workers', {}
  local shares = only and {} or call('HGETALL', key)
  for i, share in ipairs(only and call('HMGET', key, unpack(only)) or {}) do
    if share then shares[#shares + 1], shares[#shares + 2] = only[i], share end
  end
  if not shares[1] and call('EXISTS', key) == 0 then shares = undated_shares(issue_key(id)) end
  for i = 1, #shares, 2 do
    local is_wanted = not only
    for _, worker in ipairs(only or {}) do is_wanted = is_wanted or worker == shares[i] end
    if is_wanted and struct.unpack(WORKER_SHARE, shares[i + 1]) >= since then
      found[#found + 1], found[#found + 2] = shares[i], shares[i + 1]
    end
  end
  return found
end

-- script: no-writes
local function read_issue_workers(ids, since, workers)
  local rows = {}
  for _, id in ipairs(ids) do
    local shares = shares_of(id, since, workers)
    if shares[1] then rows[#rows + 1] = {id, shares} end
  end
  return rows
end

-- The same for the next issues of one part of the timeline, after the member to go on from.
-- script: no-writes
local function scan_issue_workers(within, after, count, since, workers)
  local ids, members = {}, call('ZRANGE', prefix .. 'issues:timeline',
    '(' .. after, '(' .. within .. '\255', 'BYLEX', 'LIMIT', 0, count)
  for i, member in ipairs(members) do ids[i] = member:sub(#within + UINT64_SIZE + 1) end
  return {members[count] or '', read_issue_workers(ids, since, workers)}
end

-- Does nothing if a later change got here first.
-- script: allow-oom
local function set_issue_status(id, status, time)
  local issue = ensure_issue(id)
  if tonumber(time) > (tonumber(call('HGET', issue, 'status_at')) or 0) then
    call('HSET', issue, 'resolved_at', resolve_time(issue), 'status', status, 'status_at', time)
    call('HDEL', issue, 'regressed')
    call('ZREM', prefix .. 'issues:singles', id)
    log_change(id)
  end
end

-- Says that the issue's occurrences so far are over, on a shard that has a part of it.
-- script: allow-oom
local function note_issue_recovery(id, time)
  local issue = issue_key(id)
  local last = call('HGET', issue, 'last')
  if last then
    call('HSET', issue, 'recovered', tonumber(last) > tonumber(time) and last or time)
  end
end

-- In a sketch, so that an issue counts once however many shards evict their parts of it.
local function count_eviction(id)
  local occurrences = call('HGET', issue_key(id), 'count')
  if not occurrences then return end
  local key, hash = prefix .. 'issues:evicted', redis.sha1hex(id):sub(1, SKETCH_BITS / 4)
  -- In two halves, since Lua reads at most 32 bits of hexadecimal on some platforms.
  hash = tonumber(hash:sub(1, -9), 16) * 2 ^ 32 + tonumber(hash:sub(-8), 16)
  local old = call('GET', key) or ''
  local sketch = add_to_sketch(old, struct.pack(UINT64, hash))
  if sketch ~= old then call('SET', key, sketch) end
  charge(#sketch - #old)
  call('HINCRBY', state, 'occurrences_evicted', occurrences)
end

local function remove_issue(id)
  local issue = issue_key(id)
  local service, last, size = unpack(call('HMGET', issue, 'service', 'last', 'bytes'))
  if last then call('ZREM', prefix .. 'issues:timeline', timeline_members(id, service, last)) end
  for _, field in ipairs(call('HKEYS', issue)) do
    if field:sub(1, 3) == 'by:' then call('UNLINK', issue .. ':' .. field) end
  end
  call('UNLINK', issue .. ':workers')
  call('UNLINK', issue, issue .. ':recent', issue .. ':inherited')
  for _, index in ipairs({prefix .. 'issues:touched', prefix .. 'issues:singles', issue_feed}) do
    call('ZREM', index, id)
  end
  log_change(id)
  charge(-(size or 0), 'issue_bytes')
end

-- Names up to `most` issues that this shard would have to lose to be within its limits, each with
-- when it was last touched, whether it makes room rather than expires, and whether it is a single.
-- script: no-writes
local function surplus_issues(limits, most)
  local touched, singles = prefix .. 'issues:touched', prefix .. 'issues:singles'
  local now, surplus, named, ranks = now_ms(), {}, {}, {[touched] = 0, [singles] = 0}
  local held, lone, bytes = call('ZCARD', touched), call('ZCARD', singles), counter('issue_bytes')
  local function oldest(index)
    while true do
      local id, time = unpack(call('ZRANGE', index, ranks[index], ranks[index], 'WITHSCORES'))
      if not (id and named[id]) then return id, tonumber(time) end
      ranks[index] = ranks[index] + 1
    end
  end
  while #surplus < most and held > 0 do
    local id, time = oldest(touched)
    local is_young = now - time <= limits.max_age_ms
    if is_young and held <= limits.max_count and bytes <= limits.max_bytes then break end
    -- A flood of errors that never repeat displaces its own kind, not the established issues.
    if is_young and lone > held / 2 then id, time = oldest(singles) end
    local is_single = call('ZSCORE', singles, id) and 1 or 0
    surplus[#surplus + 1], named[id] = {id, time, is_young and 1 or 0, is_single}, true
    held, lone = held - 1, lone - is_single
    bytes = bytes - (call('HGET', issue_key(id), 'bytes') or 0)
  end
  return surplus
end

-- When each issue was last touched here, or 0 if this shard has no occurrence of it.
-- script: no-writes
local function issue_arrivals(ids)
  local times = {}
  for i, id in ipairs(ids) do
    local has_part = call('HEXISTS', issue_key(id), 'count') == 1
    times[i] = has_part and tonumber(call('ZSCORE', prefix .. 'issues:touched', id)) or 0
  end
  return times
end

-- Keeps the parts of issues that other shards have seen too, as if they were touched at those times.
-- script: allow-oom
local function spare_issues(times)
  for id, time in pairs(times) do
    call('ZADD', prefix .. 'issues:touched', 'XX', 'GT', time, id)
    call('ZREM', prefix .. 'issues:singles', id)
  end
end

-- Each id maps to whether the issue makes room, which is counted, or has expired.
-- script: allow-oom
local function remove_issues(doomed)
  for id, makes_room in pairs(doomed) do
    if call('ZSCORE', prefix .. 'issues:touched', id) then
      if makes_room then count_eviction(id) end
      remove_issue(id)
    end
  end
end

-- Webhooks ----------------------------------------------------------------------------------------

-- The jobs that webhooks have yet to get, by when each is due. webhooks.py packs them.
local webhook_jobs = prefix .. 'issues:outbox'
local JOB_SIZE, MAX_JOBS = 160, 5000

-- On the issue's home shard: queues an episode's jobs, unless some collector already has.
-- script: allow-oom
local function queue_webhook_jobs(id, episode, jobs)
  local issue = ensure_issue(id)
  if tonumber(episode) <= (tonumber(call('HGET', issue, 'announced')) or -1) then return end
  call('HSET', issue, 'announced', episode)
  for _, job in ipairs(jobs) do
    if call('ZCARD', webhook_jobs) < MAX_JOBS then
      charge(call('ZADD', webhook_jobs, now_ms(), job) * JOB_SIZE, 'issue_bytes')
    else
      call('HINCRBY', state, 'notices_dropped', 1)
    end
  end
end

-- Takes entries off the feed of new and regressed issues, unless they have been added again since.
-- Each part records the episode, since any of them may outlive the others.
-- script: allow-oom
local function consume_issue_feed(entries)
  for _, entry in ipairs(entries) do
    local issue = issue_key(entry.id)
    if tonumber(call('ZSCORE', issue_feed, entry.id)) == entry.time_ms then
      call('ZREM', issue_feed, entry.id)
    end
    local announced = tonumber(call('HGET', issue, 'announced')) or -1
    if tonumber(entry.episode) > announced and call('EXISTS', issue) == 1 then
      call('HSET', issue, 'announced', entry.episode)
    end
  end
end

-- Hides a webhook's due jobs for a while. They become due again if their sender dies.
-- script: allow-oom
local function take_webhook_jobs(webhook, count, hide_ms)
  local now, found = now_ms(), {}
  for _, job in ipairs(call('ZRANGE', webhook_jobs, '-inf', now, 'BYSCORE')) do
    if #found == count then break end
    if job:sub(1, #webhook) == webhook then
      call('ZADD', webhook_jobs, now + hide_ms, job)
      found[#found + 1] = job
    end
  end
  return found
end

-- The jobs were sent, were dropped, or are postponed.
-- script: allow-oom
local function settle_webhook_jobs(jobs, outcome, delay_ms)
  for _, job in ipairs(jobs) do
    if outcome == 'postponed' then
      call('ZADD', webhook_jobs, 'XX', now_ms() + delay_ms, job)
    elseif call('ZREM', webhook_jobs, job) == 1 then
      charge(-JOB_SIZE, 'issue_bytes')
      call('HINCRBY', state, 'notices_' .. outcome, 1)
    end
  end
end

local function drop_webhook_jobs(due_before)
  local dropped = call('ZREMRANGEBYSCORE', webhook_jobs, '-inf', due_before)
  if dropped > 0 then call('HINCRBY', state, 'notices_dropped', dropped) end
  charge(-dropped * JOB_SIZE, 'issue_bytes')
end
