local series, sizes = prefix .. 'series', prefix .. 'series:sizes'

-- An estimate of what Redis spends, its entries in `sizes` included.
local function series_size(field, width)
  return 2 * #field + 10 * width + 120
end

-- The fields of `sizes` that count a series: its family's, and its service's in that family.
local function groups_of(field)
  local family, service = unpack(cjson.decode(field))
  return {family, family .. ':' .. service}
end
