-- Part of add.lua: adds a batch's rows to the counters and histograms. series.py packs them.

local MAX_IN_FAMILY, MAX_IN_SERVICE = 1000, 200
local OTHER = '(other)'

--include series

-- Returns the field that a new series counts under, and its value if it has one.
local function admit(field, width)
  local family, service = unpack(cjson.decode(field))
  local groups = groups_of(field)
  local in_family, in_service = unpack(call('HMGET', sizes, unpack(groups)))
  local size = series_size(field, width)
  local fits = (tonumber(in_family) or 0) < MAX_IN_FAMILY and has_room(size)
    and counter('series_bytes') + size <= series_limit
  if not fits or (tonumber(in_service) or 0) >= MAX_IN_SERVICE then
    local own = cjson.encode({family, service, OTHER, OTHER})
    field = (fits or call('HEXISTS', series, own) == 1) and own
      or cjson.encode({family, OTHER, OTHER, OTHER})
    groups, size = groups_of(field), series_size(field, width)
  end
  local known = call('HGET', series, field)
  if not known then
    for _, group in ipairs(groups) do call('HINCRBY', sizes, group, 1) end
    charge(size, 'series_bytes')
  end
  return field, known
end

local fields, at = {}, 1
for field in series_names:gmatch('[^\n]+') do fields[#fields + 1] = field end
local updates, missing = {}, {}

local function added(known, row, layout)
  if known then
    local old = {struct.unpack(layout, known)}
    for i = 2, #row - 1 do row[i] = row[i] + old[i] end
  end
  row[1] = now
  return struct.pack(layout, unpack(row))
end

-- A row is laid out as a stored value is, with its width in place of the time.
local layouts = {}
for i, known in ipairs(call('HMGET', series, unpack(fields))) do
  local width = struct.unpack('<d', series_rows, at)
  local layout = layouts[width] or '<' .. string.rep('d', width + 1)
  layouts[width] = layout
  local row = {struct.unpack(layout, series_rows, at)}
  at = row[#row]
  if known and not fields[i]:find(OTHER, 1, true) then
    updates[#updates + 1] = fields[i]
    updates[#updates + 1] = added(known, row, layout)
  else -- one at a time, since several may end up in one field
    missing[#missing + 1] = {fields[i], known, row, layout, width}
  end
end
if #updates > 0 then call('HSET', series, unpack(updates)) end
for _, each in ipairs(missing) do
  local field, known, row, layout, width = unpack(each)
  if known then known = call('HGET', series, field) else field, known = admit(field, width) end
  call('HSET', series, field, added(known, row, layout))
end
