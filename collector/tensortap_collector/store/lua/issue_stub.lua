-- Lets a shard hold a mark on an issue of which it has no occurrence. Returns the issue's key.
local function issue_key(id)
  local STUB_OVERHEAD = 400
  local issue = prefix .. 'issue:' .. id
  if call('ZADD', prefix .. 'issues:touched', 'NX', now_ms(), id) == 1 then
    call('HINCRBY', issue, 'bytes', STUB_OVERHEAD)
    charge(STUB_OVERHEAD, 'issue_bytes')
  end
  return issue
end
