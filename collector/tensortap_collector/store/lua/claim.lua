#!lua flags=allow-oom
-- Decides how many of a batch's occurrences of each failure count, and answers a retry the same.
-- A failure's record is the issue of its first claim, then an entry for each batch and form.

--include failure_window

local ENTRY, ENTRY_SIZE = '>c8c4dd', 28 -- batch, form, occurrences, and how many of them counted
local MAX_ENTRIES, OVERHEAD = 64, 100

age_claims(take_number(), take_number())
local batch = take()

local answers, grown = {}, 0
while taken < #ARGV do
  local key, form, issue, occurrences = take(), take(), take(), take_number()
  local current = call('HGET', claims, key)
  local record = current or call('HGET', old_claims, key) or issue
  local counted, in_form, granted = 0, occurrences, nil
  for at = HASH + 1, #record, ENTRY_SIZE do
    local its_batch, its_form, its_occurrences, its_grant = struct.unpack(ENTRY, record, at)
    counted = counted + its_grant
    if its_form == form then
      in_form = in_form + its_occurrences
      if its_batch == batch then granted = its_grant end
    end
  end
  if not granted then
    granted = math.max(0, math.min(in_form - counted, occurrences))
    if #record < MAX_ENTRIES * ENTRY_SIZE and has_room(grown + #record + ENTRY_SIZE + OVERHEAD) then
      record = record .. struct.pack(ENTRY, batch, form, occurrences, granted)
      call('HSET', claims, key, record)
      grown = grown + #record - (current and #current or -OVERHEAD)
    end
  end
  answers[#answers + 1] = {granted, record:sub(1, HASH)}
end
charge(grown, 'failure_bytes:new')
return answers
