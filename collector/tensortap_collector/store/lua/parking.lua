-- A batch that a destination refused is a hash of its own. It is listed in one of two sorted sets:
-- while parked by its time and id, and while being retried by when a collector last held it.

local PARKED_OVERHEAD = 600

local function refused_key(id) return prefix .. 'refused:' .. id end
local function parked_key(signal, name) return prefix .. 'parked:' .. signal .. ':' .. name end
local function retries_key(signal, name) return prefix .. 'retries:' .. signal .. ':' .. name end

-- A stream's ids have a dash.
local function is_retry(id) return not id:find('-', 1, true) end

local function parked_member(time, id) return struct.pack('>I8', tonumber(time)) .. id end

local function free_refused(id)
  charge(-(call('HGET', refused_key(id), 'bytes') or 0), 'parked_bytes')
  call('UNLINK', refused_key(id))
end

-- Takes a batch off the destination's queue, and returns whether it was still there.
local function settle(signal, name, id)
  if not is_retry(id) then return call('XACK', prefix .. 'batches:' .. signal, name, id) == 1 end
  if call('ZREM', retries_key(signal, name), id) == 0 then return false end
  free_refused(id)
  return true
end

-- Puts a parked batch back in the backlog, or gives it up. Returns its items.
local function unpark(signal, name, member, retry)
  local id, export = member:sub(9), export_key(signal, name)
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

-- Each signal with each of its destinations. An empty argument stands for any.
local function queues(only_signal, only_name)
  local found = {}
  for _, signal in ipairs(SIGNALS) do
    if only_signal == '' or only_signal == signal then
      for name in pairs(destinations(signal)) do
        if only_name == '' or only_name == name then found[#found + 1] = {signal, name} end
      end
    end
  end
  return found
end
