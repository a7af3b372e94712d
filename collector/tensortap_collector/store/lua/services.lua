-- The services that a shard knows, for filters to offer.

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
