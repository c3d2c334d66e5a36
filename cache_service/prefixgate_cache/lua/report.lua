-- Counts what a request has used of its limits, and grants it more output if there is room.
-- KEYS: the tenant's window, the key's window and the slots.
-- ARGV from 2: the packed report, and then any parts that replace the gateway's, one for each window.
-- Returns 0, or the milliseconds until a window has room if the wanted output is not granted.

local tokens, wanted, held_ids, ended_ids = select(6, struct.unpack(LIMITS .. 'ddI4c0I4c0', ARGV[2]))
hold_slots(held_ids)
end_slots(ended_ids)
if tokens == 0 and wanted == 0 and not ARGV[3] then return 0 end

local windows = open_windows(ARGV[2])
local wait = 0
for i, window in ipairs(windows) do
  if ARGV[2 + i] then
    save_part(window, ARGV[2 + i])
  elseif tokens ~= 0 then
    add(window, 0, tokens)
  end
  if wanted > 0 then wait = math.max(wait, seconds_until_room(window, TOKENS, 1)) end
end
if wanted > 0 and wait == 0 then
  for _, window in ipairs(windows) do add(window, 0, wanted) end
end
return math.ceil(wait * 1000)
