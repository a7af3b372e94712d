#!lua flags=no-writes
-- The workers or the models, each followed by the time at which it was last seen.

return call('ZRANGE', prefix .. take(), 0, -1, 'WITHSCORES')
