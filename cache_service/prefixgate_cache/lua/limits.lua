-- A tenant's limits over all gateways. This file is put in front of each script that uses them.
--
--   rate      HASH  gateway id -> that gateway's part of the tenant's window
--   rate:KEY  HASH  the same for a key with rates of its own
--   slots     ZSET  the ids of the slots in use, by deadline
--
-- A part is its totals, and then each second in which it counted something, oldest first. Each
-- gateway has its own part, so that after an outage it can replace what Redis has of it.
-- The gateway's limits/window.py is the same window.

local WINDOW_SECONDS = 60
local SLOT_SECONDS = 8
-- Each key outlives its content by a second. These are strings, since Redis is slow to format numbers.
local WINDOW_KEY_MS, SLOTS_KEY_MS = '61000', '9000'
local SLOT_ID_BYTES = 8
local SLOTS_PER_COMMAND = 1000
local TOTALS = '<dd' -- requests, tokens
local SECOND, SECOND_BYTES = '<ddd', 24 -- time, requests, tokens
local LIMITS = '<ddddI4c0' -- the tenant's requests and tokens, the key's, and the gateway's id
local REQUESTS, TOKENS, CONCURRENCY = 1, 2, 3 -- as in the enum Limit

local command = redis.call
local clock = tonumber(ARGV[1])

-- Returns a part's requests and tokens, and its seconds, without what has left the window.
local function unexpired(part)
  local requests, tokens, at = struct.unpack(TOTALS, part)
  while at < #part do
    local time, old_requests, old_tokens, after = struct.unpack(SECOND, part, at)
    if time + WINDOW_SECONDS > clock then break end
    requests, tokens, at = requests - old_requests, tokens - old_tokens, after
  end
  return requests, tokens, part:sub(at)
end

local function open_window(key, gateway, max_requests, max_tokens)
  local window = {
    key = key, gateway = gateway, limits = { max_requests, max_tokens },
    own = { 0, 0 }, seconds = '', others = { 0, 0 }, other_seconds = {}, seconds_left = 0,
  }
  local parts = command('HGETALL', key)
  for i = 1, #parts, 2 do
    local requests, tokens, seconds = unexpired(parts[i + 1])
    if parts[i] == gateway then
      window.own, window.seconds = { requests, tokens }, seconds
    elseif seconds == '' then
      command('HDEL', key, parts[i])
    else
      local others, newest = window.others, struct.unpack('<d', seconds, #seconds - SECOND_BYTES + 1)
      others[REQUESTS], others[TOKENS] = others[REQUESTS] + requests, others[TOKENS] + tokens
      window.other_seconds[#window.other_seconds + 1] = seconds
      window.seconds_left = math.max(window.seconds_left, newest + WINDOW_SECONDS - clock)
    end
  end
  return window
end

local function save_part(window, part)
  command('HSET', window.key, window.gateway, part)
  command('PEXPIRE', window.key, WINDOW_KEY_MS)
end

-- Takes tokens out of the latest seconds. Returns the seconds, and how many tokens they had.
local function refund(seconds, wanted)
  local at, left, changed = #seconds + 1, wanted, ''
  while left > 0 and at > 1 do
    at = at - SECOND_BYTES
    local time, requests, tokens = struct.unpack(SECOND, seconds, at)
    local refunded = math.min(left, tokens)
    left, changed = left - refunded, struct.pack(SECOND, time, requests, tokens - refunded) .. changed
  end
  return seconds:sub(1, at - 1) .. changed, wanted - left
end

local function add(window, requests, tokens)
  local own, seconds = window.own, window.seconds
  if tokens < 0 then
    local refunded
    seconds, refunded = refund(seconds, -tokens)
    tokens = -refunded
  else
    local last = #seconds - SECOND_BYTES + 1
    local time, last_requests, last_tokens = 0, 0, 0
    if last > 0 then time, last_requests, last_tokens = struct.unpack(SECOND, seconds, last) end
    if last > 0 and math.floor(time) >= math.floor(clock) then
      seconds = seconds:sub(1, last - 1)
        .. struct.pack(SECOND, math.max(time, clock), last_requests + requests, last_tokens + tokens)
    else
      seconds = seconds .. struct.pack(SECOND, clock, requests, tokens)
    end
  end
  window.own, window.seconds = { own[REQUESTS] + requests, own[TOKENS] + tokens }, seconds
  save_part(window, struct.pack(TOTALS, window.own[REQUESTS], window.own[TOKENS]) .. seconds)
end

-- Returns how long it takes until the window has room for `amount` more REQUESTS or TOKENS.
local function seconds_until_room(window, unit, amount)
  local excess = window.own[unit] + window.others[unit] + amount - window.limits[unit]
  if window.limits[unit] == 0 or excess <= 0 then return 0 end
  local packed, seconds = window.seconds .. table.concat(window.other_seconds), {}
  for at = 1, #packed, SECOND_BYTES do seconds[#seconds + 1] = { struct.unpack(SECOND, packed, at) } end
  table.sort(seconds, function(a, b) return a[1] < b[1] end)
  for _, second in ipairs(seconds) do
    excess = excess - second[1 + unit]
    if excess <= 0 then return second[1] + WINDOW_SECONDS - clock end
  end
  return WINDOW_SECONDS
end

-- Opens the windows of the limits that start a packed claim or report; see limits.py.
-- The limits' keys are the last three.
local function open_windows(packed)
  local requests, tokens, key_requests, key_tokens, gateway = struct.unpack(LIMITS, packed)
  local windows = {}
  if requests + tokens > 0 then windows[1] = open_window(KEYS[#KEYS - 2], gateway, requests, tokens) end
  if key_requests + key_tokens > 0 then
    windows[#windows + 1] = open_window(KEYS[#KEYS - 1], gateway, key_requests, key_tokens)
    windows[#windows].is_keys = true
  end
  return windows
end

local slots = KEYS[#KEYS]

local function end_slots(ids)
  for first = 1, #ids, SLOTS_PER_COMMAND * SLOT_ID_BYTES do
    local members, last = {}, math.min(#ids, first + SLOTS_PER_COMMAND * SLOT_ID_BYTES - 1)
    for at = first, last, SLOT_ID_BYTES do members[#members + 1] = ids:sub(at, at + SLOT_ID_BYTES - 1) end
    command('ZREM', slots, unpack(members))
  end
end

local function hold_slots(ids)
  for at = 1, #ids, SLOT_ID_BYTES do
    command('ZADD', slots, clock + SLOT_SECONDS, ids:sub(at, at + SLOT_ID_BYTES - 1))
  end
  if ids ~= '' then command('PEXPIRE', slots, SLOTS_KEY_MS) end
end

-- Returns how many of the tenant's slots are free. Stale leases matter only if too few are.
local function free_slots(limit, ids, ended_ids)
  local free = limit - command('ZCARD', slots)
  if free >= #ids / SLOT_ID_BYTES then return free end
  end_slots(ended_ids .. ids) -- Its own too, since this may be a retry.
  command('ZREMRANGEBYSCORE', slots, '-inf', clock)
  return math.max(0, limit - command('ZCARD', slots))
end

-- Returns the limit that keeps a request out for longest, if any, with its window and that time.
local function exceeded_rate(windows, input)
  local limit, window, longest = nil, nil, 0
  for _, each in ipairs(windows) do
    if each.limits[TOKENS] > 0 and input > each.limits[TOKENS] then return TOKENS, each, 0 end
    for unit = REQUESTS, TOKENS do
      local seconds = seconds_until_room(each, unit, unit == TOKENS and input or 1)
      if seconds > longest then limit, window, longest = unit, each, seconds end
    end
  end
  return limit, window, longest
end

-- Decides a claim, given the matches of its prompt, and charges it if it is admitted.
-- Returns whether it is, and the packed verdict.
local function decide(claim, num_blocks, num_runs)
  local windows = open_windows(claim)
  local concurrent, input, output, public, block_size, run_tokens, ids, ended_ids =
    select(6, struct.unpack(LIMITS .. 'ddddddI4c0I4c0', claim))
  local stored = num_runs > 0 and (math.floor(public / run_tokens) + num_runs) * run_tokens or 0
  input = math.max(1, input - math.max(public + num_blocks * block_size, stored))

  local limit, window, retry_seconds = exceeded_rate(windows, input)
  local num_slots, is_crowded = 0, false
  if not limit and concurrent > 0 then
    local free = free_slots(concurrent, ids, ended_ids)
    num_slots = math.min(free, #ids / SLOT_ID_BYTES)
    is_crowded = free - num_slots < concurrent / 2
    if num_slots == 0 then limit = CONCURRENCY end
  end
  local is_keys = window and window.is_keys and 1 or 0
  local verdict = struct.pack(
    '<BBdI8I4B', limit or 0, is_keys, retry_seconds, input, num_slots, is_crowded and 1 or 0
  )
  for _, each in ipairs(windows) do
    verdict = verdict .. struct.pack(
      '<I8I8dB', each.others[REQUESTS], each.others[TOKENS], each.seconds_left, math.min(#each.seconds, 1)
    )
    if not limit then add(each, 1, input + output) end
  end
  hold_slots(ids:sub(1, num_slots * SLOT_ID_BYTES))
  return not limit, verdict
end
