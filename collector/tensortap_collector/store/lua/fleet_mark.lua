#!lua flags=allow-oom
-- Gives a silent process a new state, unless it has been heard since the verdict.

local STATE_AT = 29 -- in the pulse that fleet_beat.lua packs

local member, seen, verdict = take(), take_number(), take_number()
local key = prefix .. 'beat:' .. member
local pulse = call('HGET', key, 'pulse')
if pulse and struct.unpack('>I8', pulse, 9) == seen then
  pulse = pulse:sub(1, STATE_AT - 1) .. string.char(verdict) .. pulse:sub(STATE_AT + 1)
  call('HSET', key, 'pulse', pulse)
  call('ZADD', prefix .. 'beats:ended', seen, member)
end
