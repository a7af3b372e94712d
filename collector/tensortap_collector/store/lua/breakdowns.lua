-- Where an issue happens: its occurrences by worker, host and so on, in slices of time.
-- The latest slice is open, and is counted in sorted sets. Earlier ones are sealed into fields of
-- the issue's hash, and merge as they age. No slice spans the issue's latest resolve.
-- A function that changes an issue returns the bytes by which that has grown.

-- Estimates of what Redis spends beside the payload.
local VALUE_OVERHEAD, DIMENSION_OVERHEAD = 64, 160

local function slice_field(start) return string.format('slice:%.0f', start) end

-- The start of the slice that a time belongs in by now.
local function slice_start(time, now, resolved_at)
  local start = 0
  for _, scale in ipairs(SLICE_SCALES) do
    local length, max_age = unpack(scale)
    if now - time <= max_age then
      start = math.floor(math.min(time, now) / length) * length
      break
    end
  end
  return time > resolved_at and resolved_at > 0 and math.max(start, resolved_at + 1) or start
end

local function replace_field(issue, field, value)
  local old = call('HSTRLEN', issue, field)
  return #value - old + call('HSET', issue, field, value) * VALUE_OVERHEAD
end

local function delete_field(issue, field)
  local old = call('HSTRLEN', issue, field)
  return -old - call('HDEL', issue, field) * VALUE_OVERHEAD
end

-- The Space-Saving algorithm. A newcomer takes over the lowest score, so a culprit that appears
-- late cannot be pushed out by rarer newcomers. Readers subtract what it inherited.
local function replace_rarest(issue, dimension, newcomer)
  local value, score = unpack(call('ZPOPMIN', issue .. ':by:' .. dimension))
  local inherited = issue .. ':inherited'
  local old, new = dimension .. ':' .. value, dimension .. ':' .. newcomer
  local grown = #new + VALUE_OVERHEAD - call('HDEL', inherited, old) * (#old + VALUE_OVERHEAD)
  call('HSET', inherited, new, score)
  call('ZADD', issue .. ':by:' .. dimension, score, newcomer)
  return grown - #value - VALUE_OVERHEAD
end

local function add_to_open_slice(issue, breakdowns)
  local grown = 0
  for _, breakdown in ipairs(breakdowns) do
    local dimension, total = breakdown.dimension, breakdown.total
    local key = issue .. ':by:' .. dimension
    if call('HINCRBY', issue, 'by:' .. dimension, total) == tonumber(total) then
      grown = grown + DIMENSION_OVERHEAD
    end
    for i, value in ipairs(breakdown.values) do
      local count = breakdown.counts[i]
      if not call('ZADD', key, 'XX', 'INCR', count, value) then
        if call('ZCARD', key) >= MAX_BREAKDOWN_VALUES then
          grown = grown + replace_rarest(issue, dimension, value)
        end
        grown = grown + #value + VALUE_OVERHEAD
        call('ZINCRBY', key, count, value)
      end
    end
  end
  return grown
end

-- The latest occurrence of the slice's most frequent worker stands for a culprit that has paused.
local function keep_typical(issue, update)
  local leader = call('ZRANGE', issue .. ':by:worker', -1, -1)[1]
  for _, sample in ipairs(update.recent) do
    if sample.worker == leader then
      return replace_field(issue, 'typical', sample.data or update.best)
    end
  end
  return 0
end

-- In the form of a sealed one, and with the bytes that its sorted sets take.
local function open_slice(issue)
  local count, sealed, last, typical = unpack(
    call('HMGET', issue, 'count', 'sealed', 'last', 'typical'))
  local slice = {count = (count or 0) - (sealed or 0), last = tonumber(last) or 0, by = {}}
  slice.typical = typical or nil
  local inherited, size = as_table(call('HGETALL', issue .. ':inherited')), 0
  for name in pairs(inherited) do size = size + #name + VALUE_OVERHEAD end
  for _, field in ipairs(call('HKEYS', issue)) do
    if field:sub(1, 3) == 'by:' then
      local dimension, counts = field:sub(4), {}
      local scores = as_table(call('ZRANGE', issue .. ':' .. field, 0, -1, 'WITHSCORES'))
      for value, score in pairs(scores) do
        counts[value] = score - (inherited[dimension .. ':' .. value] or 0)
        size = size + #value + VALUE_OVERHEAD
      end
      slice.by[dimension] = {total = tonumber(call('HGET', issue, field)), counts = counts}
      size = size + DIMENSION_OVERHEAD
    end
  end
  return slice, size
end

local function drop_rarest(counts)
  local values = {}
  for value in pairs(counts) do values[#values + 1] = value end
  if #values <= MAX_BREAKDOWN_VALUES then return end
  table.sort(values, function(a, b) return counts[a] > counts[b] end)
  for i = MAX_BREAKDOWN_VALUES + 1, #values do counts[values[i]] = nil end
end

local function add_to_sealed_slice(issue, start, added)
  local packed = call('HGET', issue, slice_field(start))
  local slice = packed and cmsgpack.unpack(packed) or {count = 0, last = 0, by = {}}
  if added.count >= slice.count then slice.typical = added.typical or slice.typical end
  slice.count, slice.last = slice.count + added.count, math.max(slice.last, added.last)
  for dimension, more in pairs(added.by) do
    local sum = slice.by[dimension] or {total = 0, counts = {}}
    sum.total = sum.total + more.total
    for value, count in pairs(more.counts) do sum.counts[value] = (sum.counts[value] or 0) + count end
    drop_rarest(sum.counts)
    slice.by[dimension] = sum
  end
  return replace_field(issue, slice_field(start), cmsgpack.pack(slice))
end

local function seal_open_slice(issue, start)
  local slice, size = open_slice(issue)
  for dimension in pairs(slice.by) do
    call('HDEL', issue, 'by:' .. dimension)
    call('UNLINK', issue .. ':by:' .. dimension)
  end
  call('UNLINK', issue .. ':inherited')
  call('HSET', issue, 'sealed', call('HGET', issue, 'count'))
  return add_to_sealed_slice(issue, start, slice) + delete_field(issue, 'typical') - size
end

local function merge_aged_slices(issue, now, resolved_at)
  local grown = 0
  for _, field in ipairs(call('HKEYS', issue)) do
    local start = tonumber(field:match('^slice:(%d+)$'))
    local merged = start and slice_start(start, now, resolved_at)
    if start and merged < start then
      local slice = cmsgpack.unpack(call('HGET', issue, field))
      grown = grown + delete_field(issue, field) + add_to_sealed_slice(issue, merged, slice)
    end
  end
  return grown
end

local function as_slice(update)
  local slice = {count = tonumber(update.count), last = tonumber(update.last_seen), by = {}}
  slice.typical = update.recent[1] and (update.recent[1].data or update.best)
  for _, breakdown in ipairs(update.breakdowns) do
    local counts = {}
    for i, value in ipairs(breakdown.values) do counts[value] = tonumber(breakdown.counts[i]) end
    slice.by[breakdown.dimension] = {total = tonumber(breakdown.total), counts = counts}
  end
  return slice
end

-- Call it before the issue's count and last time take the update in.
-- An issue that was stored without slices has one open slice, which began at 0.
local function add_breakdowns(issue, update, now, resolved_at)
  if #update.breakdowns == 0 then return 0 end
  local open, count = unpack(call('HMGET', issue, 'open_slice', 'count'))
  local start, grown = slice_start(tonumber(update.last_seen), now, resolved_at), 0
  open = tonumber(open) or 0
  if start < open then -- It was delivered late, and belongs to the time when it happened.
    call('HINCRBY', issue, 'sealed', update.count)
    return add_to_sealed_slice(issue, start, as_slice(update))
  end
  if start > open then
    if count then grown = seal_open_slice(issue, open) + merge_aged_slices(issue, now, resolved_at) end
    call('HSET', issue, 'open_slice', string.format('%.0f', start))
  end
  grown = grown + add_to_open_slice(issue, update.breakdowns)
  return grown + keep_typical(issue, update)
end

-- Each start, and its slice in MessagePack.
local function packed_slices(issue)
  local start = call('HGET', issue, 'open_slice') or '0'
  local slices = {{start, cmsgpack.pack((open_slice(issue)))}}
  for _, field in ipairs(call('HKEYS', issue)) do
    if field:sub(1, 6) == 'slice:' then
      slices[#slices + 1] = {field:sub(7), call('HGET', issue, field)}
    end
  end
  return slices
end
