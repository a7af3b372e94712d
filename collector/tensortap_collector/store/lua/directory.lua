-- Looks names up without reading the fleet: the services, and the workers that have a name.

-- Of a set ordered by its members, the first member of each run that has the same `key_of`.
local function firsts_of_runs(set, key_of)
  local found, start = {}, '-'
  while true do
    local member = call('ZRANGE', set, start, '+', 'BYLEX', 'LIMIT', 0, 1)[1]
    if not member then return found end
    found[#found + 1] = member
    start = '(' .. key_of(member) .. '\255'
  end
end

-- Workers and processes are JSON arrays that begin with the service.
local function service_part(member) return member:match('^.-", "') end

-- A worker or process of each service, and the head of an issue of each.
-- script: no-writes
local function list_services()
  local members, heads, met = firsts_of_runs(prefix .. 'beats', service_part), {}, {}
  for _, worker in ipairs(call('ZRANGE', prefix .. 'workers', 0, -1)) do
    local service = service_part(worker)
    if not met[service] then met[service], members[#members + 1] = true, worker end
  end
  local function facet_of(member) return member:sub(1, 8) end
  for _, member in ipairs(firsts_of_runs(prefix .. 'issues:timeline', facet_of)) do
    heads[#heads + 1] = call('HGET', issue_key(member:sub(17)), 'head') or nil
  end
  return {members, heads}
end

local function has_any(text, needles)
  for _, needle in ipairs(needles) do
    if text:find(needle, 1, true) then return true end
  end
  return false
end

-- Of a run of processes, the resource and status of those whose resource in lower case has one of
-- `needles`, or whose status has one of `uuids`. Also the last process, unless the run is short.
-- script: no-writes
local function search_processes(start, count, needles, uuids)
  local rows = {}
  local processes = call('ZRANGE', prefix .. 'beats', start, '+', 'BYLEX', 'LIMIT', 0, count)
  for _, process in ipairs(processes) do
    local key = process_key(process)
    local worker = call('HGET', key, 'worker')
    local status = #uuids > 0 and call('HGET', key, 'status') or ''
    if worker and (has_any(worker:lower(), needles) or has_any(status, uuids)) then
      rows[#rows + 1] = {worker, status}
    end
  end
  return {processes[count] or '', rows}
end

-- The same of the workers that batches have shown, with HSCAN's cursor.
-- script: no-writes
local function search_senders(cursor, count, needles)
  local scan, found = call('HSCAN', prefix .. 'workers:records', cursor, 'COUNT', count), {}
  for i = 2, #scan[2], 2 do
    if has_any(scan[2][i]:lower(), needles) then found[#found + 1] = scan[2][i] end
  end
  return {scan[1], found}
end
