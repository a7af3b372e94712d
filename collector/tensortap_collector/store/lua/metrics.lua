-- The fleet's counters and histograms. A series is a field of one hash, whose value is doubles:
-- the time of the last addition, then the figures. metrics.py packs a batch's rows.

local series, series_sizes = prefix .. 'series', prefix .. 'series:sizes'
local MAX_SERIES_IN_SERVICE = 200 -- of one family

-- An estimate of what Redis spends, its entries in `series_sizes` included.
local function series_size(field, width)
  return 2 * #field + 10 * width + 120
end

-- The fields of `series_sizes` that count a series: its family's, and its service's in that family.
local function series_groups(field)
  local family, service = unpack(cjson.decode(field))
  return {family, family .. ':' .. service}
end

-- Returns the field that a new series counts under, and its value if it has one.
local function admit_series(field, width, max_bytes)
  local family, service = unpack(cjson.decode(field))
  local groups = series_groups(field)
  local in_family, in_service = unpack(call('HMGET', series_sizes, unpack(groups)))
  local size = series_size(field, width)
  local fits = (tonumber(in_family) or 0) < MAX_SERIES and has_room(size)
    and counter('series_bytes') + size <= max_bytes
  if not fits or (tonumber(in_service) or 0) >= MAX_SERIES_IN_SERVICE then
    local own = cjson.encode({family, service, OTHER, OTHER})
    field = (fits or call('HEXISTS', series, own) == 1) and own
      or cjson.encode({family, OTHER, OTHER, OTHER})
    groups, size = series_groups(field), series_size(field, width)
  end
  local known = call('HGET', series, field)
  if not known then
    for _, group in ipairs(groups) do call('HINCRBY', series_sizes, group, 1) end
    charge(size, 'series_bytes')
  end
  return field, known
end

-- The value to store: the time, then the packed row added to what is known.
local row_layouts = {}
local function add_row(known, row, now)
  local time = struct.pack(FIGURE, now)
  if not known then return time .. row end
  local layout = row_layouts[#row] or FIGURE .. FIGURE:sub(2):rep(#row / FIGURE_SIZE - 1)
  row_layouts[#row] = layout
  local sums, old = {struct.unpack(layout, row)}, {struct.unpack(layout, known, FIGURE_SIZE + 1)}
  for i = 1, #row / FIGURE_SIZE do sums[i] = sums[i] + old[i] end
  return time .. struct.pack(layout, unpack(sums))
end

local function count_series(fields, rows, max_bytes, now)
  local updates, one_by_one = {}, {} -- the latter, since several may end up in one field
  local stored = call('HMGET', series, unpack(fields))
  for i, known in ipairs(stored) do
    if known and not fields[i]:find(OTHER, 1, true) then
      updates[#updates + 1] = fields[i]
      updates[#updates + 1] = add_row(known, rows[i], now)
    else
      one_by_one[#one_by_one + 1] = i
    end
  end
  if #updates > 0 then call('HSET', series, unpack(updates)) end
  for _, i in ipairs(one_by_one) do
    local field, known = fields[i], nil
    if stored[i] then
      known = call('HGET', series, field)
    else
      field, known = admit_series(field, #rows[i] / FIGURE_SIZE, max_bytes)
    end
    call('HSET', series, field, add_row(known, rows[i], now))
  end
end

-- Forgets those of the series that have not been added to since a time.
-- script: allow-oom
local function forget_series(fields, idle_since_ms)
  for _, field in ipairs(fields) do
    local value = call('HGET', series, field)
    if value and struct.unpack(FIGURE, value) <= idle_since_ms then
      call('HDEL', series, field)
      for _, group in ipairs(series_groups(field)) do
        if call('HINCRBY', series_sizes, group, -1) <= 0 then call('HDEL', series_sizes, group) end
      end
      charge(-series_size(field, #value / FIGURE_SIZE - 1), 'series_bytes')
    end
  end
end
