-- Export: each destination is a consumer group on a signal's stream of batches, with counters.
--
-- A batch that a destination refused is copied to a hash of its own, which is listed in one of two
-- sorted sets: while parked by its time and id, and while being retried by when it was last held.
--
-- Of a backlog that has moved to a collector's disk, the destination's hash keeps `disk:FILE`, how
-- many items the file holds, and `heard:FILE`. While a file is missing, `gone:FILE` has its items.

local PARKED_OVERHEAD = 600

local function stream_key(signal) return prefix .. 'batches:' .. signal end
local function export_key(signal, name) return prefix .. 'export:' .. signal .. ':' .. name end
local function parked_key(signal, name) return prefix .. 'parked:' .. signal .. ':' .. name end
local function retries_key(signal, name) return prefix .. 'retries:' .. signal .. ':' .. name end
local function refused_key(id) return prefix .. 'refused:' .. id end

local function parked_member(time, id) return struct.pack(UINT64, tonumber(time)) .. id end
local function parked_id(member) return member:sub(UINT64_SIZE + 1) end

-- A stream's ids have a dash.
local function is_retry(id) return not id:find('-', 1, true) end

-- Each destination of a signal, with the id of the last batch that it has read.
local function destinations(signal)
  local found = {}
  if call('EXISTS', stream_key(signal)) == 1 then
    for _, group in ipairs(call('XINFO', 'GROUPS', stream_key(signal))) do
      group = as_table(group)
      found[group['name']] = group['last-delivered-id']
    end
  end
  return found
end

-- Each signal with each of its destinations. An argument of nil stands for any.
local function export_queues(only_signal, only_name)
  local found = {}
  for _, signal in ipairs(only_signal and {only_signal} or SIGNALS) do
    for name in pairs(destinations(signal)) do
      if name == (only_name or name) then found[#found + 1] = {signal = signal, name = name} end
    end
  end
  return found
end

-- The items that a destination has yet to take.
local function backlog(signal, name)
  local left, key = counter('stored:' .. signal), export_key(signal, name)
  local counts = call('HMGET', key, 'skipped', 'exported', 'lost', 'dropped', 'parked')
  for _, settled in ipairs(counts) do left = left - (settled or 0) end
  return left
end

local function free_refused(id)
  charge(-(call('HGET', refused_key(id), 'bytes') or 0), 'parked_bytes')
  call('UNLINK', refused_key(id))
end

-- Takes a batch off the destination's queue, and returns whether it was still there.
local function dequeue(signal, name, id)
  if not is_retry(id) then return call('XACK', stream_key(signal), name, id) == 1 end
  if call('ZREM', retries_key(signal, name), id) == 0 then return false end
  free_refused(id)
  return true
end

-- Puts a parked batch back in the backlog, or gives it up. Returns its items.
local function unpark(signal, name, member, retry)
  local id, export = parked_id(member), export_key(signal, name)
  local items = tonumber(call('HGET', refused_key(id), 'items')) or 0
  call('ZREM', parked_key(signal, name), member)
  call('HINCRBY', export, 'parked', 0 - items)
  if retry then
    call('ZADD', retries_key(signal, name), 0, id)
  else
    call('HINCRBY', export, 'lost', items)
    free_refused(id)
  end
  return items
end

-- The disks ---------------------------------------------------------------------------------------

-- Takes up to `most` items off a file's count, down to what it still holds, and returns how many.
-- So a repeat takes none, nor does a batch that the file kept through a crash.
local function take_from_disk(export, disk, most)
  if not disk then return 0 end
  local field = 'disk:' .. disk.name
  local taken = math.min(most, (call('HGET', export, field) or 0) - disk.items)
  if taken <= 0 then return 0 end
  if call('HINCRBY', export, field, 0 - taken) == 0 then
    call('HDEL', export, field, 'heard:' .. disk.name)
  end
  return taken
end

local function add_to_disk(export, name, items)
  call('HINCRBY', export, 'disk:' .. name, items)
  call('HSET', export, 'heard:' .. name, counter('clock'))
end

local function count_dropped(export, items)
  if items == 0 then return end
  call('HINCRBY', export, 'dropped', items)
  call('HINCRBY', export, 'untold', items)
end

local function give_up_silent_disks(export, before)
  for field, value in pairs(as_table(call('HGETALL', export))) do
    local name = field:match('^heard:(.*)')
    if name and tonumber(value) < before then
      local items = take_from_disk(export, {name = name, items = 0}, math.huge)
      count_dropped(export, items)
      call('HINCRBY', export, 'gone:' .. name, items)
    end
  end
end

-- A file that had been given up is back, and its items with it.
local function recover_disk(export, disk)
  local gone = tonumber(call('HGET', export, 'gone:' .. disk.name))
  if not gone then return end
  call('HDEL', export, 'gone:' .. disk.name)
  gone = math.min(gone, disk.items)
  if gone == 0 then return end
  call('HINCRBY', export, 'dropped', 0 - gone)
  add_to_disk(export, disk.name, gone)
end

-- script: allow-oom
local function move_batches(signal, destination, batches, name)
  for _, batch in ipairs(batches) do
    if dequeue(signal, destination, batch.id) then
      add_to_disk(export_key(signal, destination), name, batch.items)
    end
  end
end

-- Whether every other signal's batches came later, so that trimming would take those out of turn.
local function precedes_others(signal, arrived)
  for _, other in ipairs(SIGNALS) do
    local key = prefix .. 'catalog:' .. other
    local before = string.format('%d', arrived - 1)
    if other ~= signal and call('XRANGE', key, '-', before, 'COUNT', 1)[1] then return false end
  end
  return true
end

-- The `Pressure` on the first batch from `start` on. What has arrived since a batch is measured by
-- the lookup segments, each of which serves about a 32nd of the budget.
local function pressure_from(signal, start, share)
  local entry = call('XRANGE', prefix .. 'catalog:' .. signal, start, '+', 'COUNT', 1)[1]
  if not entry then return 0 end
  local segment, budget = tonumber(as_table(entry[2]).segment), counter('budget')
  local is_near_the_end = counter('bytes') > budget * 0.8
    and segment <= counter('oldest_segment:' .. signal) + 1
  local arrived = tonumber(entry[1]:match('%d+'))
  if is_near_the_end and now_ms() - arrived > 1000 and precedes_others(signal, arrived) then
    return 2
  end
  local since = 0
  for number = segment + 1, counter('segment:' .. signal) do
    since = since + (call('HGET', prefix .. 'lookup:' .. signal .. ':' .. number, 'filled') or 0)
  end
  if since <= budget * share then return 0 end
  return is_near_the_end and 2 or 1
end

-- script: allow-oom
local function check_backlog(signal, destination, disk, share)
  local export, read = export_key(signal, destination), destinations(signal)[destination]
  if not read then return {0, 0, 0} end
  recover_disk(export, disk)
  count_dropped(export, take_from_disk(export, disk, math.huge))
  local heard = call('HGET', export, 'heard:' .. disk.name)
  if heard and tonumber(heard) ~= counter('clock') then add_to_disk(export, disk.name, 0) end
  local untold = tonumber(call('HGET', export, 'untold'))
  if untold then call('HDEL', export, 'untold') end
  local pending = call('XPENDING', stream_key(signal), destination, '-', '+', 1)[1]
  local being_sent = pending and pressure_from(signal, pending[1], share) or 0
  return {being_sent, pressure_from(signal, '(' .. read, share), untold or 0}
end

-- The queue ---------------------------------------------------------------------------------------

-- Takes a batch out of the backlog, wherever it is. Returns how many of its items were still there.
local function settle(signal, name, id, items, disk)
  if dequeue(signal, name, id) then return items end
  return take_from_disk(export_key(signal, name), disk, items)
end

-- Only batches that are still pending count, so a repeat adds nothing.
-- script: allow-oom
local function acknowledge_batches(signal, destination, batches, lost, disk)
  local settled = 0
  for _, batch in ipairs(batches) do
    settled = settled + settle(signal, destination, batch.id, batch.items, disk)
  end
  if settled > 0 then
    lost = math.max(0, math.min(lost, settled)) -- the figure comes from the destination
    call('HINCRBY', export_key(signal, destination), 'exported', settled - lost)
    call('HINCRBY', export_key(signal, destination), 'lost', lost)
    call('HSET', export_key(signal, destination), 'taken_at', now_ms())
    call('HDEL', export_key(signal, destination), 'failures', 'failing_since', 'failure')
  end
end

-- Counts a request that the destination did not take. Its next acknowledgement ends the run.
-- script: allow-oom
local function note_export_failure(signal, destination, reason, objection)
  local export, now = export_key(signal, destination), now_ms()
  if call('EXISTS', export) == 0 then return end
  call('HINCRBY', export, 'failures', 1)
  call('HSETNX', export, 'failing_since', now)
  call('HSET', export, 'failed_at', now, 'failure', reason, 'objection', objection)
end

-- Restarts the idle time of pending batches. A destination that Redis has forgotten has none.
-- script: allow-oom
local function hold_batches(signal, destination, consumer, ids)
  if not destinations(signal)[destination] then return end
  for _, id in ipairs(ids) do
    if is_retry(id) then
      call('ZADD', retries_key(signal, destination), 'XX', now_ms(), id)
    else
      call('XCLAIM', stream_key(signal), destination, consumer, 0, id, 'JUSTID')
    end
  end
end

-- Takes batches that are to be retried, unless a collector has held them in the last `idle_ms`.
-- script: allow-oom
local function take_retries(signal, destination, idle_ms, count)
  local key, now, found = retries_key(signal, destination), now_ms(), {}
  local held_before = idle_ms > 0 and now - idle_ms or '+inf'
  for _, id in ipairs(call('ZRANGE', key, 0, held_before, 'BYSCORE', 'LIMIT', 0, count)) do
    local items, data = unpack(call('HMGET', refused_key(id), 'items', 'data'))
    if data then
      call('ZADD', key, now, id)
      found[#found + 1] = {id, items, data}
    else
      call('ZREM', key, id) -- Redis has evicted it
    end
  end
  return found
end

-- Parked batches ----------------------------------------------------------------------------------

-- Whether a destination lacks this signal, rather than being away or wrongly addressed.
local function takes_only_others(signal, name)
  local function has_taken(each)
    return tonumber(call('HGET', export_key(each, name), 'exported') or 0) > 0
  end
  if has_taken(signal) then return false end
  for _, other in ipairs(SIGNALS) do
    if has_taken(other) then return true end
  end
  return false
end

-- Settles a batch, and keeps a copy of its `refused` items, which `data` holds, if there is room.
-- script: allow-oom
local function park_batch(signal, destination, id, items, lost, refused, copy_id, reason, data,
                          max_bytes, is_unsupported, disk)
  local size = math.floor((#data + #reason) * 1.25) + PARKED_OVERHEAD -- the allocator rounds up
  local fits = is_retry(id) or counter('parked_bytes') + size <= max_bytes and has_room(size)
  local export, now = export_key(signal, destination), now_ms()
  local is_hopeless = is_unsupported and takes_only_others(signal, destination)
  if not fits and refused == items and not is_hopeless then return 'waiting' end
  local settled = settle(signal, destination, id, items, disk)
  if settled == 0 then return 'settled' end

  -- `settled` is less than `items` only if a crash has left a repeat in a file.
  call('HINCRBY', export, 'exported', settled - lost - refused)
  call('HINCRBY', export, 'lost', lost)
  call('HINCRBY', export, fits and 'parked' or 'lost', refused)
  if not fits then return 'lost' end
  call('HSET', refused_key(copy_id),
    'at', now, 'items', refused, 'reason', reason, 'data', data, 'bytes', size)
  call('ZADD', parked_key(signal, destination), 0, parked_member(now, copy_id))
  charge(size, 'parked_bytes')
  return 'parked'
end

-- The newest parked batches below a position, for each signal and destination.
-- script: no-writes
local function list_parked(signal, destination, below, count)
  local rows = {}
  for _, queue in ipairs(export_queues(signal, destination)) do
    local key = parked_key(queue.signal, queue.name)
    local members = call('ZRANGE', key, '(' .. below, '-', 'BYLEX', 'REV', 'LIMIT', 0, count)
    for _, member in ipairs(members) do
      local fields = call('HMGET', refused_key(parked_id(member)), 'items', 'bytes', 'reason')
      if fields[1] then rows[#rows + 1] = {member, queue.signal, queue.name, unpack(fields)} end
    end
  end
  return rows
end

-- Retries or discards parked batches: the one `id`, or some of those parked by `until_ms`.
-- Returns how many, their items, and that time, with which to call again until there are none.
-- script: allow-oom
local function release_parked(signal, destination, id, retry, until_ms)
  local queues = export_queues(signal, destination)
  -- Not the present time: after a failover, Redis's clock may be behind the one that parked them.
  if not until_ms then
    until_ms = 0
    for _, queue in ipairs(queues) do
      local newest = call('ZRANGE', parked_key(queue.signal, queue.name), -1, -1)[1]
      if newest then until_ms = math.max(until_ms, (struct.unpack(UINT64, newest))) end
    end
  end

  local from, to = '-', '(' .. parked_member(until_ms + 1, '')
  if id then
    from = '[' .. parked_member(call('HGET', refused_key(id), 'at') or 0, id)
    to = from
  end

  local batches, items = 0, 0
  for _, queue in ipairs(queues) do
    local key = parked_key(queue.signal, queue.name)
    for _, member in ipairs(call('ZRANGE', key, from, to, 'BYLEX', 'LIMIT', 0, 200)) do
      batches, items = batches + 1, items + unpark(queue.signal, queue.name, member, retry)
    end
  end
  return {batches, items, until_ms}
end

-- Destinations ------------------------------------------------------------------------------------

-- A part in each call, so as not to hold Redis for long. Returns whether none is left.
local function abandon_refused(signal, name)
  for _, member in ipairs(call('ZRANGE', parked_key(signal, name), 0, 499)) do
    unpark(signal, name, member, true)
  end
  local retries = retries_key(signal, name)
  for _, id in ipairs(call('ZRANGE', retries, 0, 499)) do
    local items = call('HGET', refused_key(id), 'items') or 0
    call('HINCRBY', state, 'abandoned', items)
    call('HINCRBY', export_key(signal, name), 'lost', items)
    dequeue(signal, name, id)
  end
  return call('EXISTS', parked_key(signal, name), retries) == 0
end

-- Records the shard's budget, creates or renews the caller's queues, and forgets those that nobody
-- has renewed for `grace_ms`. A caller that does not know the destinations gives no `queues`.
-- script: allow-oom
local function register_collector(budget, queues, grace_ms)
  call('HSET', state, 'budget', budget)
  if not queues then return end

  -- This clock runs only while some collector does, so an outage of them all forgets nothing.
  local now, longest_tick_ms = now_ms(), 5000
  local tick = math.max(0, math.min(now - counter('clock_read'), longest_tick_ms))
  local clock = call('HINCRBY', state, 'clock', tick)
  call('HSET', state, 'clock_read', now)

  for _, queue in ipairs(queues) do
    local export = export_key(queue.signal, queue.name)
    if not destinations(queue.signal)[queue.name] then
      -- From the start: a new destination gets all that is still held.
      call('XGROUP', 'CREATE', stream_key(queue.signal), queue.name, 0, 'MKSTREAM')
      call('DEL', export)
      call('HSET', export, 'skipped', counter('trimmed:' .. queue.signal))
    end
    call('HSET', export, 'renewed', clock, 'drops', queue.drops and 1 or 0)
    give_up_silent_disks(export, clock - grace_ms)
  end

  for _, queue in ipairs(export_queues()) do
    local signal, name = queue.signal, queue.name
    local renewed = call('HGET', export_key(signal, name), 'renewed') or 0
    if clock - renewed > grace_ms and abandon_refused(signal, name) then
      call('HINCRBY', state, 'abandoned', backlog(signal, name))
      call('XGROUP', 'DESTROY', stream_key(signal), name)
      call('DEL', export_key(signal, name))
    end
  end
end

-- The shard's counters, and those of each destination and signal.
-- script: no-writes
local function read_status()
  local exports = {}
  for i, queue in ipairs(export_queues()) do
    local signal, name = queue.signal, queue.name
    local counts = call('HMGET', export_key(signal, name), 'exported', 'parked', 'lost', 'dropped')
    local health = call('HMGET', export_key(signal, name),
      'taken_at', 'failures', 'failing_since', 'failed_at', 'failure', 'objection')
    local parked = call('ZRANGE', parked_key(signal, name), -1, -1)[1]
    local refusal = parked and call('HMGET', refused_key(parked_id(parked)), 'at', 'reason') or {}
    exports[i] = {name, signal, {backlog(signal, name), unpack(counts)}, health, refusal}
  end
  return {call('HGETALL', state), exports}
end
