#!lua flags=allow-oom
-- Forgets those of the given series that have not been added to since a time.

--include series

local idle_since = take_number()
while taken < #ARGV do
  local field = take()
  local value = call('HGET', series, field)
  if value and struct.unpack('<d', value) <= idle_since then
    call('HDEL', series, field)
    for _, group in ipairs(groups_of(field)) do
      if call('HINCRBY', sizes, group, -1) <= 0 then call('HDEL', sizes, group) end
    end
    charge(-series_size(field, #value / 8 - 1), 'series_bytes')
  end
end
