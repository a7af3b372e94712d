#!lua flags=allow-oom
-- Removes ended processes, parameter lists and reports that are too old or over their share.
-- Returns 1 when it stopped early and should run again.

local now, work = now_ms(), 500

local function trim(index, share, remove, spared)
  local max_age, target = take_number(), take_number()
  while work > 0 do
    local member, time = unpack(call('ZRANGE', index, 0, 0, 'WITHSCORES'))
    if not member then return end
    local crowded = counter(share) > target and now - time >= (spared or 0)
    if now - time <= max_age and not crowded then return end
    call('ZREM', index, member)
    charge(-remove(member), share)
    work = work - 1
  end
end

local function remove_process(member)
  local size = call('HGET', prefix .. 'beat:' .. member, 'bytes') or 0
  call('UNLINK', prefix .. 'beat:' .. member)
  call('ZREM', prefix .. 'beats', member)
  return size
end

-- Twice: those that have only just ended are what people look for, so they give way last.
trim(prefix .. 'beats:ended', 'beat_bytes', remove_process, 600 * 1000)
trim(prefix .. 'beats:ended', 'beat_bytes', remove_process, 0)
for _, name in ipairs({'parameters', 'reports'}) do
  trim(prefix .. name .. ':used', name .. '_bytes', function(field)
    local size = 2 * #field + call('HSTRLEN', prefix .. name, field) + FLEET_OVERHEAD
    return call('HDEL', prefix .. name, field) * size
  end)
end
return work <= 0 and 1 or 0
