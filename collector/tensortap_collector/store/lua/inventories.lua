#!lua flags=no-writes
-- Each worker that has listed its models, followed by its latest list.

return call('HGETALL', prefix .. 'workers:inventories')
