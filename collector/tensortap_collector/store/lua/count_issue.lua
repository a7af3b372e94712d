-- Part of add.lua: adds a batch's occurrences of one issue to this shard's part of it.

-- Estimates of what Redis spends beside the payload.
local ISSUE_OVERHEAD, SAMPLE_OVERHEAD, VALUE_OVERHEAD, DIMENSION_OVERHEAD = 1800, 140, 64, 160
local MAX_RECENT, MAX_VALUES = 5, 100
-- As in trend.py: a field, the minutes in each of its buckets, and how many buckets it keeps.
local TRENDS = {{'trend:1h', 1, 60}, {'trend:24h', 60, 24}, {'trend:30d', 1440, 30}}
local BUCKET, BUCKET_SIZE = '>I4d', 12

-- Lua's own < on strings follows the server's locale.
local function precedes(a, b)
  for i = 1, #a do
    if a:byte(i) ~= b:byte(i) then return a:byte(i) < b:byte(i) end
  end
  return false
end

--include issue_changed
--include sketch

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

-- The Space-Saving algorithm. A newcomer takes over the lowest score, so a culprit that appears
-- late cannot be pushed out by rarer newcomers. Readers subtract what it inherited.
local function make_room(issue, dimension, newcomer)
  local value, score = unpack(call('ZPOPMIN', issue .. ':by:' .. dimension))
  local inherited = issue .. ':inherited'
  local old, new = dimension .. ':' .. value, dimension .. ':' .. newcomer
  local grown = #new + VALUE_OVERHEAD - call('HDEL', inherited, old) * (#old + VALUE_OVERHEAD)
  call('HSET', inherited, new, score)
  call('ZADD', issue .. ':by:' .. dimension, score, newcomer)
  return grown - #value - VALUE_OVERHEAD
end

local function add_breakdowns(issue)
  local grown = 0
  for _ = 1, take_number() do
    local dimension, total = take(), take()
    local key = issue .. ':by:' .. dimension
    if call('HINCRBY', issue, 'by:' .. dimension, total) == tonumber(total) then
      grown = grown + DIMENSION_OVERHEAD
    end
    for _ = 1, take_number() do
      local value, count = take(), take()
      if not call('ZADD', key, 'XX', 'INCR', count, value) then
        if call('ZCARD', key) >= MAX_VALUES then
          grown = grown + make_room(issue, dimension, value)
        end
        grown = grown + #value + VALUE_OVERHEAD
        call('ZINCRBY', key, count, value)
      end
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

local function add_trends(issue, minutes)
  local grown, this_minute = 0, math.floor(now / 60000)
  for _, scale in ipairs(TRENDS) do
    local field, width, length = unpack(scale)
    local old = call('HGET', issue, field) or ''
    local trend, oldest = old, math.floor(this_minute / width) - length + 1
    for at = 1, #minutes, BUCKET_SIZE do
      local minute, count = struct.unpack(BUCKET, minutes, at)
      local bucket = math.floor(math.min(minute, this_minute) / width)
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

local function count_issue()
  local issue_id, service, count, first, last = take(), take(), take(), take(), take()
  local rank, head, best, workers, minutes = take(), take(), take(), take(), take()
  local issue, timeline = prefix .. 'issue:' .. issue_id, prefix .. 'issues:timeline'
  local old_first, old_last, old_rank, old_sketch, status, status_at, regressed = unpack(
    call('HMGET', issue, 'first', 'last', 'rank', 'workers', 'status', 'status_at', 'regressed'))
  local grown = old_first and 0 or ISSUE_OVERHEAD

  call('ZADD', prefix .. 'issues:touched', now, issue_id)
  if old_first or status then
    call('ZREM', prefix .. 'issues:singles', issue_id)
  else
    call('ZADD', prefix .. 'issues:singles', now, issue_id)
  end
  local is_new = call('HINCRBY', issue, 'count', count) == tonumber(count)
  if count ~= '0' then
    -- By the occurrence's own time, so that a late replay reopens nothing.
    local is_back = status == 'resolved' and not regressed and tonumber(last) > tonumber(status_at)
    if is_back then
      call('HSET', issue, 'regressed', 1)
      note_change(issue_id)
    end
    if is_new or is_back then call('ZADD', prefix .. 'issues:news', now, issue_id) end
  end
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
    note_change(issue_id)
  end
  local sketch = add_to_sketch(old_sketch or '', workers)
  if sketch ~= old_sketch then
    call('HSET', issue, 'workers', sketch)
    grown = grown + #sketch - #(old_sketch or '')
  end
  grown = grown + add_trends(issue, minutes)
  grown = grown + add_samples(issue .. ':recent')
  grown = grown + add_breakdowns(issue)
  call('HINCRBY', issue, 'bytes', grown)
  charge(grown, 'issue_bytes')
end
