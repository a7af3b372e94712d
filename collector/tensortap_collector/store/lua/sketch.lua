-- A sketch counts distinct things by their smallest hashes, sorted and packed.
local MAX_SKETCH = 2048

local function add_to_sketch(sketch, hashes)
  for at = 1, #hashes, HASH do
    local hash = struct.unpack('>I8', hashes, at)
    local low, high = 0, #sketch / HASH
    while low < high do
      local middle = math.floor((low + high) / 2)
      if struct.unpack('>I8', sketch, middle * HASH + 1) < hash then
        low = middle + 1
      else
        high = middle
      end
    end
    local packed, cut = hashes:sub(at, at + HASH - 1), low * HASH
    if low < MAX_SKETCH and sketch:sub(cut + 1, cut + HASH) ~= packed then
      sketch = sketch:sub(1, cut) .. packed .. sketch:sub(cut + 1, (MAX_SKETCH - 1) * HASH)
    end
  end
  return sketch
end
