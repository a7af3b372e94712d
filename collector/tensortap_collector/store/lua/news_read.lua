#!lua flags=allow-oom
-- Marks news as dealt with. The mark is on each part, since any of them may outlive the others.

while taken < #ARGV do
  local id, time, episode = take(), take_number(), take()
  local issue = prefix .. 'issue:' .. id
  if tonumber(call('ZSCORE', prefix .. 'issues:news', id)) == time then
    call('ZREM', prefix .. 'issues:news', id)
  end
  local announced = tonumber(call('HGET', issue, 'announced')) or -1
  if tonumber(episode) > announced and call('EXISTS', issue) == 1 then
    call('HSET', issue, 'announced', episode)
  end
end
