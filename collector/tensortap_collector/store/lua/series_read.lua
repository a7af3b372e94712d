#!lua flags=no-writes
-- The time, and this shard's part of every series.

return {now_ms(), call('HGETALL', prefix .. 'series')}
