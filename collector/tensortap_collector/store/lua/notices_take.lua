#!lua flags=allow-oom
-- Leases a webhook's due notices. They become due again if their sender dies.

--include outbox

local webhook, wanted, lease = take(), take_number(), take_number()
local now, found = now_ms(), {}
for _, notice in ipairs(call('ZRANGE', outbox, '-inf', now, 'BYSCORE')) do
  if #found == wanted then break end
  if notice:sub(1, #webhook) == webhook then
    call('ZADD', outbox, now + lease, notice)
    found[#found + 1] = notice
  end
end
return found
