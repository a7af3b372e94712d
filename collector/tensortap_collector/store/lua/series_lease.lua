#!lua flags=allow-oom
-- Takes or renews the lease to report the fleet's metrics, or with no duration gives it up.

local name, duration, lease = take(), take_number(), prefix .. 'series:lease'
if (call('GET', lease) or name) ~= name then return 0 end
if duration > 0 then call('SET', lease, name, 'PX', duration) else call('DEL', lease) end
return 1
