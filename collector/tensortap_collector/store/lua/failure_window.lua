-- Claims live in two generations, so that forgetting one is a single command.
local claims, old_claims = prefix .. 'failures:new', prefix .. 'failures:old'

local function age_claims(window, max_bytes)
  local now = now_ms()
  local age = now - counter('failures_since')
  if age <= window and counter('failure_bytes:new') <= max_bytes / 2 then return end
  for _ = 1, age > 2 * window and 2 or 1 do
    charge(-counter('failure_bytes:old'))
    call('UNLINK', old_claims)
    if call('EXISTS', claims) == 1 then call('RENAME', claims, old_claims) end
    call('HSET', state, 'failure_bytes:old', counter('failure_bytes:new'), 'failure_bytes:new', 0)
  end
  call('HSET', state, 'failures_since', now)
end
