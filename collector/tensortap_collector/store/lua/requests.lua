-- Request records. requests.py describes their segments, chunks and index.

local request_segments = prefix .. 'requests:segments'
local request_gaps = prefix .. 'requests:gaps'

local function request_key(segment, kind)
  return prefix .. 'requests:' .. segment.name .. ':' .. kind
end

local function save_request_segment(segment)
  call('HSET', request_segments, segment.name, cmsgpack.pack(segment))
end

-- The oldest first.
local function load_request_segments()
  local segments = {}
  for i, packed in ipairs(call('HVALS', request_segments)) do
    segments[i] = cmsgpack.unpack(packed)
  end
  table.sort(segments, function(a, b) return a.number < b.number end)
  return segments
end

-- A key's field in the segment's index, and the fingerprint that begins its entries there.
local function request_bucket(segment, keys, at)
  local hash, fingerprint = struct.unpack(REQUEST_KEY, keys, at)
  return struct.pack('>I2', hash % segment.buckets), fingerprint
end

-- Where a bucket's entries with this fingerprint begin, the oldest first.
local function request_entries(bucket, fingerprint)
  local found, at = {}, bucket:find(fingerprint, 1, true)
  while at do
    if (at - 1) % REQUEST_ENTRY_SIZE == 0 then found[#found + 1] = at end
    at = bucket:find(fingerprint, at + 1, true)
  end
  return found
end

local function open_request_segment(tier, limits, now)
  local current = 'request_segment:' .. tier
  local packed = call('HGET', request_segments, tier .. ':' .. counter(current))
  local segment = packed and cmsgpack.unpack(packed)
  if segment and not segment.expired
    and segment.chunk_bytes + segment.index_bytes < limits.segment_bytes
    and now - segment.started < limits.ages_ms[tier] / REQUEST_SEGMENTS then
    return segment
  end
  local number = call('HINCRBY', state, 'request_segments', 1)
  call('HSET', state, current, number)
  charge(REQUEST_SEGMENT_BYTES, 'request_bytes')
  return {
    name = tier .. ':' .. number, number = number, tier = tier, buckets = limits.buckets,
    started = now, written = now, chunks = 0, newest = 0, longest = 0,
    chunk_bytes = 0, index_bytes = REQUEST_SEGMENT_BYTES,
  }
end

-- Returns by how many bytes the index grew.
local function index_request_chunk(segment, keys, number)
  local index, reference = request_key(segment, 'index'), struct.pack('>I3', number)
  local fields, fingerprints = {}, {}
  for i = 1, #keys / REQUEST_KEY_SIZE do
    fields[i], fingerprints[i] = request_bucket(segment, keys, (i - 1) * REQUEST_KEY_SIZE + 1)
  end
  local latest, updates, grown = {}, {}, #fields * REQUEST_ENTRY_BYTES
  for i, stored in ipairs(call('HMGET', index, unpack(fields))) do
    local bucket = latest[fields[i]] or stored
    if not bucket then
      bucket, grown = '', grown + REQUEST_BUCKET_BYTES
    elseif #bucket > REQUEST_MAX_CHUNKS * REQUEST_ENTRY_SIZE then
      -- An id that every client sends must not make its bucket grow without bound.
      local entries = request_entries(bucket, fingerprints[i])
      if #entries > REQUEST_MAX_CHUNKS then
        bucket = bucket:sub(1, entries[1] - 1) .. bucket:sub(entries[1] + REQUEST_ENTRY_SIZE)
        grown = grown - REQUEST_ENTRY_BYTES
      end
    end
    bucket = bucket .. fingerprints[i] .. reference
    latest[fields[i]], updates[2 * i - 1] = bucket, fields[i]
    updates[2 * i] = bucket
  end
  call('HSET', index, unpack(updates))
  return grown
end

-- Returns the bytes that it takes.
local function add_request_chunk(segment, chunk)
  call('HSET', request_key(segment, 'chunks'), segment.chunks, chunk.data)
  call('APPEND', request_key(segment, 'heads'), chunk.head)
  segment.chunks = segment.chunks + 1
  local grown = index_request_chunk(segment, chunk.keys, segment.chunks - 1)
  segment.newest = math.max(segment.newest, chunk.newest)
  segment.longest = math.max(segment.longest, chunk.longest)
  segment.chunk_bytes, segment.index_bytes = segment.chunk_bytes + chunk.size,
    segment.index_bytes + grown
  return chunk.size + grown
end

local function add_request_gap(gap)
  local added = call('ZADD', request_gaps, gap.time, gap.member)
  charge(added * (#gap.member + REQUEST_GAP_BYTES), 'request_bytes')
end

-- `records` comes from `joined_requests`.
local function add_request_records(records, limits, now)
  for _, gap in ipairs(records.gaps) do add_request_gap(gap) end
  for tier, chunks in pairs(records.chunks) do
    local segment, grown = open_request_segment(tier, limits, now), 0
    for _, chunk in ipairs(chunks) do grown = grown + add_request_chunk(segment, chunk) end
    charge(grown, 'request_bytes')
    segment.written = now
    save_request_segment(segment)
  end
end

-- The index stays for a while, to tell an id that has expired from one that was never seen.
local function expire_request_segment(segment)
  call('UNLINK', request_key(segment, 'chunks'), request_key(segment, 'heads'))
  charge(-segment.chunk_bytes, 'request_bytes')
  segment.expired, segment.chunk_bytes = true, 0
  save_request_segment(segment)
  local field = 'requests_expired_until'
  call('HSET', state, field, string.format('%d', math.max(counter(field), segment.written)))
end

local function forget_request_segment(segment)
  call('UNLINK', request_key(segment, 'index'))
  call('HDEL', request_segments, segment.name)
  charge(-segment.index_bytes, 'request_bytes')
end

local function trim_request_gaps(limits, now)
  while true do
    local member, time = least_recent(request_gaps)
    if not member then return end
    if now - time / 1000 <= limits.ages_ms.healthy then
      if call('ZCARD', request_gaps) <= limits.max_gaps then return end
      call('HSET', state, 'request_gaps_lost_until', string.format('%d', time))
    end
    call('ZREM', request_gaps, member)
    charge(-(#member + REQUEST_GAP_BYTES), 'request_bytes')
  end
end

-- `limits` comes from `RequestRecords.limits`, and `target` is what the whole shard may hold.
local function trim_request_records(limits, target, now)
  if counter('request_bytes') == 0 then return end
  trim_request_gaps(limits, now)
  local share = math.min(limits.bytes, target / 2)
  local live, expired, failed_bytes, expired_bytes = {healthy = {}, failed = {}}, {}, 0, 0
  local function expire(segment)
    if not segment.expired then expire_request_segment(segment) end
    expired[#expired + 1], expired_bytes = segment, expired_bytes + segment.index_bytes
  end

  for _, segment in ipairs(load_request_segments()) do
    local ages = (now - segment.written) / limits.ages_ms[segment.tier]
    if ages > 2 then
      if not segment.expired then expire_request_segment(segment) end
      forget_request_segment(segment)
    elseif ages > 1 or segment.expired then
      expire(segment)
    else
      table.insert(live[segment.tier], segment)
      if segment.tier == 'failed' then
        failed_bytes = failed_bytes + segment.chunk_bytes + segment.index_bytes
      end
    end
  end

  while counter('request_bytes') > share do
    local healthy, failed = live.healthy[1], live.failed[1]
    if expired[1] and (expired_bytes > share / 8 or not (healthy or failed)) then
      expired_bytes = expired_bytes - expired[1].index_bytes
      forget_request_segment(table.remove(expired, 1))
    elseif failed and (not healthy or failed_bytes > share / 2 and failed.written < healthy.started)
    then
      failed_bytes = failed_bytes - failed.chunk_bytes - failed.index_bytes
      expire(table.remove(live.failed, 1))
    elseif healthy then
      expire(table.remove(live.healthy, 1))
    else
      return
    end
  end
end

-- The chunks that may hold parts under these keys: for each key the newest `most` of each tier.
-- Also the numbers of the keys that have expired parts, and of those that have more chunks.
-- script: no-writes
local function find_request_chunks(keys, most)
  local segments, chunks, read, expired, cut = load_request_segments(), {}, {}, {}, {}
  for at = 1, #keys, REQUEST_KEY_SIZE do
    local key, room = (at - 1) / REQUEST_KEY_SIZE, {healthy = most, failed = most}
    for n = #segments, 1, -1 do
      local segment = segments[n]
      local field, fingerprint = request_bucket(segment, keys, at)
      local bucket = call('HGET', request_key(segment, 'index'), field) or ''
      local entries = request_entries(bucket, fingerprint)
      if segment.expired and entries[1] then expired[#expired + 1] = key end
      for i = segment.expired and 0 or #entries, 1, -1 do
        if room[segment.tier] == 0 then
          cut[#cut + 1] = key
          break
        end
        room[segment.tier] = room[segment.tier] - 1
        local number = struct.unpack('>I3', bucket, entries[i] + #fingerprint)
        local name = segment.name .. ':' .. number
        if not read[name] then
          read[name] = true
          chunks[#chunks + 1] = call('HGET', request_key(segment, 'chunks'), number) or nil
        end
      end
    end
  end
  return {chunks, expired, cut}
end

-- The gaps that end from `since` on, the time until which gaps were lost, and until which
-- records have expired.
-- script: no-writes
local function read_request_gaps(since)
  local gaps = call('ZRANGE', request_gaps, since, '+inf', 'BYSCORE')
  return {gaps, counter('request_gaps_lost_until'), counter('requests_expired_until') * 1000}
end
