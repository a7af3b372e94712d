-- The long cursors of lists of issues, which issue_cursors.py explains.

-- A stored cursor is the hash of the one before it, then ids.
local issue_cursors, issue_cursor_times = prefix .. 'issues:cursors', prefix .. 'issues:cursors:used'
local CURSOR_OVERHEAD = 200

-- Returns 1 if it is kept. The least recently stored ones make room.
-- script: allow-oom
local function keep_issue_cursor(hash, data, max_bytes)
  if call('HEXISTS', issue_cursors, hash) == 0 then
    local size, budget = #data + CURSOR_OVERHEAD, counter('budget')
    if budget > 0 then max_bytes = math.min(max_bytes, budget / 50) end
    if size > max_bytes then return 0 end
    while counter('issue_cursor_bytes') + size > max_bytes do
      local oldest = call('ZPOPMIN', issue_cursor_times)[1]
      if not oldest then break end
      charge(-call('HSTRLEN', issue_cursors, oldest) - CURSOR_OVERHEAD, 'issue_cursor_bytes')
      call('HDEL', issue_cursors, oldest)
    end
    if not has_room(size) then return 0 end
    call('HSET', issue_cursors, hash, data)
    charge(size, 'issue_cursor_bytes')
  end
  call('ZADD', issue_cursor_times, now_ms(), hash)
  return 1
end

-- The ids of a stored cursor and of those before it, or nil unless all are kept.
-- script: no-writes
local function read_issue_cursors(hash)
  local found = {}
  for _ = 1, call('HLEN', issue_cursors) do
    local data = call('HGET', issue_cursors, hash)
    if not data then return nil end
    hash, found[#found + 1] = data:sub(1, HASH_SIZE), data:sub(HASH_SIZE + 1)
    if hash == string.rep('\0', HASH_SIZE) then return found end
  end
  return nil
end
