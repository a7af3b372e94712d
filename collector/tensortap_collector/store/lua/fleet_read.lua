#!lua flags=no-writes
-- A run of processes in order, each with its pulse and, if it is live, the fields asked for.

local STATE_AT, LIVE = 29, 0 -- in the pulse that fleet_beat.lua packs

local from, to, count = take(), take(), take()
local rows = {}
for i, member in ipairs(call('ZRANGE', prefix .. 'beats', from, to, 'BYLEX', 'LIMIT', 0, count)) do
  local key = prefix .. 'beat:' .. member
  local pulse = call('HGET', key, 'pulse')
  local wanted = #ARGV > 3 and pulse and pulse:byte(STATE_AT) == LIVE
  rows[i] = {member, pulse, unpack(wanted and call('HMGET', key, unpack(ARGV, 4)) or {})}
end
return rows
