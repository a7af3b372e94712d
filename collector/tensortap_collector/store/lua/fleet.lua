-- The fleet: the workers and models that batches show, heartbeats, collectors and live settings.

-- Estimates of what Redis spends beside the text: on an entry of a hash or set, and on a process.
local ENTRY_OVERHEAD, PROCESS_OVERHEAD = 200, 800

-- What batches show -------------------------------------------------------------------------------

local function record_fleet(fleet, now)
  local grown, records = 0, prefix .. 'workers:records'
  for worker, record in pairs(fleet.workers) do
    local known = call('HGET', records, worker)
    if record ~= known then
      call('HSET', records, worker, record)
      grown = grown + #record - (known and #known or -2 * (#worker + ENTRY_OVERHEAD))
    end
    call('ZADD', prefix .. 'workers', now, worker)
  end
  for _, model in ipairs(fleet.models) do
    grown = grown + call('ZADD', prefix .. 'models', now, model) * (#model + ENTRY_OVERHEAD)
  end
  local inventories = prefix .. 'workers:inventories'
  for _, inventory in ipairs(fleet.inventories) do
    local worker, record = inventory.worker, inventory.record
    local known = call('HGET', inventories, worker)
    -- By the worker's own time, so that a batch which comes late changes nothing.
    local time = struct.unpack(INVENTORY_TIMES, record)
    if not known or time > struct.unpack(INVENTORY_TIMES, known) then
      call('HSET', inventories, worker, record)
      grown = grown + #record - (known and #known or -(#worker + ENTRY_OVERHEAD))
    end
  end
  charge(grown, 'fleet_bytes')
end

local function remove_model(model)
  call('ZREM', prefix .. 'models', model)
  charge(-(#model + ENTRY_OVERHEAD), 'fleet_bytes')
end

local function remove_worker(worker)
  local record = call('HSTRLEN', prefix .. 'workers:records', worker)
  call('HDEL', prefix .. 'workers:records', worker)
  call('ZREM', prefix .. 'workers', worker)
  charge(-(record + 2 * (#worker + ENTRY_OVERHEAD)), 'fleet_bytes')
  local inventory = call('HSTRLEN', prefix .. 'workers:inventories', worker)
  if call('HDEL', prefix .. 'workers:inventories', worker) == 1 then
    charge(-(inventory + #worker + ENTRY_OVERHEAD), 'fleet_bytes')
  end
end

-- Heartbeats --------------------------------------------------------------------------------------

-- A process is a hash. Its field `pulse` is the heartbeat's header, followed by JSON of its route.
local function process_key(process) return prefix .. 'beat:' .. process end

-- Keeps a process's latest heartbeat: its `status`, and with its layers the `whole` of it.
local function add_heartbeat(beat, max_bytes, now)
  local process, sequence, goodbye, route = beat.process, beat.sequence, beat.goodbye, beat.route
  local key, worker, status, whole = process_key(process), beat.worker, beat.status, beat.whole
  local header, old_size = unpack(call('HMGET', key, 'pulse', 'bytes'))
  local since = now
  if header then
    local old_sequence, seen, old_since, _, _, route_at = struct.unpack(HEADER, header)
    -- A process that stands in for the worker repeats its last sequence.
    local may_repeat = goodbye or beat.stands_in
    if sequence < old_sequence or (sequence == old_sequence and not may_repeat) then
      return 'late'
    end
    -- The collector does not count: a load balancer may pick another for each heartbeat.
    local same_relay = cjson.decode(header:sub(route_at))[2] == cjson.decode(route)[2]
    if same_relay and now - seen <= beat.lapse_ms then since = old_since end
  end

  local outcome, others = 'kept', counter('beat_bytes') - (old_size or 0)
  local size = PROCESS_OVERHEAD + 3 * #process + #route + #worker + #status
  -- Layers give way first, so that there is still room to know who is alive.
  if others + size + #whole > max_bytes * 0.75 or not has_room(size + #whole - (old_size or 0)) then
    outcome, whole = 'without layers', ''
    if not header and (others + size > max_bytes or not has_room(size)) then return 'full' end
  end
  size = size + #whole

  header = struct.pack(HEADER, sequence, now, since, beat.interval_ms, goodbye and LEFT or LIVE)
  call('HSET', key,
    'pulse', header .. route, 'worker', worker, 'status', status, 'whole', whole, 'bytes', size)
  call('ZADD', prefix .. 'beats', 0, process)
  if goodbye then
    call('ZADD', prefix .. 'beats:ended', now, process)
  else
    call('ZREM', prefix .. 'beats:ended', process)
  end
  charge(size - (old_size or 0), 'beat_bytes')
  return outcome
end

-- Returns each one's outcome, or the error that it met, which must not fail the others.
-- Heartbeats have a bound of their own, and a full Redis must not make the fleet look dead.
-- script: allow-oom
local function add_heartbeats(beats, max_bytes)
  local outcomes, now = {}, now_ms()
  for i, beat in ipairs(beats) do
    local _, outcome = pcall(add_heartbeat, beat, max_bytes, now)
    outcomes[i] = type(outcome) == 'table' and outcome.err or outcome
  end
  return outcomes
end

-- A run of processes in order, each with its header and, if it is live, the fields asked for.
-- script: no-writes
local function list_heartbeats(start, stop, count, fields)
  local rows = {}
  local processes = call('ZRANGE', prefix .. 'beats', start, stop, 'BYLEX', 'LIMIT', 0, count)
  for i, process in ipairs(processes) do
    local key = process_key(process)
    local header = call('HGET', key, 'pulse')
    local wanted = #fields > 0 and header and select(5, struct.unpack(HEADER, header)) == LIVE
    rows[i] = {process, header, unpack(wanted and call('HMGET', key, unpack(fields)) or {})}
  end
  return rows
end

-- The resource, the status and the header of each process.
-- script: no-writes
local function read_heartbeats(processes)
  local rows = {}
  for i, process in ipairs(processes) do
    rows[i] = call('HMGET', process_key(process), 'worker', 'status', 'pulse')
  end
  return rows
end

-- Gives a silent process a new state, unless it has been heard since `seen_ms`.
-- script: allow-oom
local function set_process_state(process, seen_ms, new_state)
  local key = process_key(process)
  local header = call('HGET', key, 'pulse')
  if not header then return end
  local sequence, seen, since, interval, _, route_at = struct.unpack(HEADER, header)
  if seen ~= seen_ms then return end
  header = struct.pack(HEADER, sequence, seen, since, interval, new_state) .. header:sub(route_at)
  call('HSET', key, 'pulse', header)
  call('ZADD', prefix .. 'beats:ended', seen, process)
end

-- Returns the bytes that it frees.
local function remove_process(process)
  local size = call('HGET', process_key(process), 'bytes') or 0
  call('UNLINK', process_key(process))
  call('ZREM', prefix .. 'beats', process)
  return size
end

-- Parameter lists, releases and findings ----------------------------------------------------------

-- Each is a cache: a hash, with a sorted set of when its entries were last used.
local function cache_entry_size(field, length) return 2 * #field + length + ENTRY_OVERHEAD end

-- Renews an entry, adding it first if a value is given and fits. An empty value is a value.
-- Returns the entry's length, or 'missing' or 'full'.
-- script: allow-oom
local function keep_cache_entry(cache, field, value, max_bytes)
  local entries, share = prefix .. cache, cache .. '_bytes'
  if call('HEXISTS', entries, field) == 0 then
    local size = cache_entry_size(field, #(value or ''))
    if counter(share) + size > max_bytes or not has_room(size) then return 'full' end
    if not value then return 'missing' end
    call('HSET', entries, field, value)
    charge(size, share)
  end
  call('ZADD', entries .. ':used', now_ms(), field)
  return call('HSTRLEN', entries, field)
end

-- Sets an entry's value, if that fits.
-- script: allow-oom
local function replace_cache_entry(cache, field, value, max_bytes)
  local entries, share = prefix .. cache, cache .. '_bytes'
  local grown = cache_entry_size(field, #value)
  if call('HEXISTS', entries, field) == 1 then grown = #value - call('HSTRLEN', entries, field) end
  if grown > 0 and (counter(share) + grown > max_bytes or not has_room(grown)) then return end
  call('HSET', entries, field, value)
  charge(grown, share)
  call('ZADD', entries .. ':used', now_ms(), field)
end

-- The entry stays, without its value.
-- script: allow-oom
local function empty_cache_entry(cache, field)
  local length = call('HSTRLEN', prefix .. cache, field)
  if length > 0 then
    call('HSET', prefix .. cache, field, '')
    charge(-length, cache .. '_bytes')
  end
end

-- Returns the bytes that it frees.
local function remove_cache_entry(cache, field)
  local size = cache_entry_size(field, call('HSTRLEN', prefix .. cache, field))
  return call('HDEL', prefix .. cache, field) * size
end

-- As `keep_cache_entry`, but a report that was sent and then unused for so long is made anew.
-- script: allow-oom
local function keep_report(field, value, unused_ms, max_bytes)
  local used = unused_ms and call('ZSCORE', prefix .. 'reports:used', field)
  if used and now_ms() - used >= unused_ms and call('HSTRLEN', prefix .. 'reports', field) == 0 then
    charge(-remove_cache_entry('reports', field), 'reports_bytes')
  end
  return keep_cache_entry('reports', field, value, max_bytes)
end

-- Collectors --------------------------------------------------------------------------------------

-- Notes that a collector can take heartbeats, and gives it the fleet checks' lease if that is free.
-- Returns the time, whether it has the lease, and for each collector: since when it has been up,
-- its last check-in, and the gap between check-ins that makes a lapse.
-- script: allow-oom
local function check_in(collector, lapse_ms, disturbed)
  local forget_after_ms = 3600 * 1000
  local now, key = now_ms(), prefix .. 'patrol:collectors'
  local known = as_table(call('HGETALL', key))
  local since, last = (known[collector] or ''):match('(%d+) (%d+)')
  if not known[collector] then charge(#collector + ENTRY_OVERHEAD) end
  if disturbed or not since or now - last > lapse_ms then since = now end
  call('HSET', key, collector, string.format('%d %d %d', since, now, lapse_ms))

  for other, times in pairs(known) do
    if other ~= collector and now - times:match(' (%d+)') > forget_after_ms then
      call('HDEL', key, other)
      charge(-(#other + ENTRY_OVERHEAD))
    end
  end
  return {now, hold_lease('patrol', collector, 2 * lapse_ms), call('HGETALL', key)}
end

-- Live settings -----------------------------------------------------------------------------------

-- An entry is its start and its end, and then JSON. Each script returns the time and some entries.
local live_settings = prefix .. 'settings'

local function delete_setting(id, entry)
  call('HDEL', live_settings, id)
  charge(-(#entry + ENTRY_OVERHEAD))
end

-- Returns the latest start among those that are left.
local function expire_settings(now)
  local latest = 0
  for id, entry in pairs(as_table(call('HGETALL', live_settings))) do
    local from, to = struct.unpack(SETTING_TIMES, entry)
    if to <= now then delete_setting(id, entry) else latest = math.max(latest, from) end
  end
  return latest
end

-- script: allow-oom
local function list_settings()
  local now = now_ms()
  expire_settings(now)
  return {now, call('HGETALL', live_settings)}
end

-- script: allow-oom
local function add_setting(id, json, lifetime_ms)
  local now = now_ms()
  local latest = expire_settings(now)
  local entry = call('HGET', live_settings, id)
  if not entry and call('HLEN', live_settings) < MAX_SETTINGS then
    -- No two start together, so that it is clear which is the later one.
    entry = struct.pack(SETTING_TIMES, math.max(now, latest + 1), now + lifetime_ms) .. json
    call('HSET', live_settings, id, entry)
    charge(#entry + ENTRY_OVERHEAD)
  end
  return {now, entry and {id, entry} or {}}
end

-- script: allow-oom
local function remove_setting(id)
  local now = now_ms()
  expire_settings(now)
  local entry = call('HGET', live_settings, id)
  if entry then delete_setting(id, entry) end
  return {now, entry and {id, entry} or {}}
end
