-- Finds how much of a chain each pool can reuse, and leases the deepest block of the longest match.
-- With a claim, it first checks the request against its limits; see limits.lua.
-- KEYS: one tree per pool, the store's if there are chains of runs, and the limits' with a claim.
-- ARGV from 3: lease id, lease deadline, the joined hashes, the packed number of pools and gaps with
-- a byte for each chain of runs that is 1 if it needs snapshots, the claim or '', then those chains.
-- Returns the verdict or '', and packed numbers unless that refuses: the leased pool's number, for
-- each pool its match in blocks and the deepest block, and for each chain of runs its match and
-- how much of that is resumable.
-- Returns nothing if the gaps hide the longest match or the store's; see Gaps in cache.proto.

local HASH_BYTES = 16
local BLOCKS_PER_READ = 128
local lease, deadline = ARGV[3], ARGV[4]
local num_pools, num_gaps, stride, num_run_gaps, run_stride, first_flag =
  struct.unpack('<I4I4I4I4I4', ARGV[6])
local blocks = { hashes = ARGV[5], num_gaps = num_gaps, stride = stride }

local function hash_at(chain, position)
  return chain.hashes:sub((position - 1) * HASH_BYTES + 1, position * HASH_BYTES)
end

local function is_before_gap(chain, position) return position > 0 and position <= chain.num_gaps end

-- Returns the depth of the hash at a position. If a gap follows it, returns the gap's last depth.
local function depth_at(chain, position)
  return position + math.min(position, chain.num_gaps) * (chain.stride - 1)
end

-- Returns the position of the deepest hash that the tree has, or 0.
local function longest_match(tree, chain)
  local low, high = 0, math.floor(#chain.hashes / HASH_BYTES)
  local middle = 1 -- Most trees lack even the first.
  while low < high do
    local is_listed = call('HEXISTS', tree.entries, hash_at(chain, middle)) == 1
    if is_listed then low = middle else high = middle - 1 end
    middle = math.ceil((low + high) / 2)
  end
  return low
end

-- Backs off from a match to its deepest resumable block, or to a gap. Returns the position and id.
local function deepest_resumable(tree, match)
  if match <= num_gaps then return match, 0 end
  local deepest = get(tree, hash_at(blocks, match))
  if deepest.block < UNRESUMABLE then return match, deepest.block end
  for top = match - 1, num_gaps + 1, -BLOCKS_PER_READ do
    local wanted = {}
    for i = 1, math.min(top - num_gaps, BLOCKS_PER_READ) do wanted[i] = hash_at(blocks, top + 1 - i) end
    for i, packed in ipairs(call('HMGET', tree.entries, unpack(wanted))) do
      local block = packed and struct.unpack('<I4', packed)
      if block and block < UNRESUMABLE then return top + 1 - i, block end
    end
  end
  return num_gaps, 0
end

local function use_run(store, name)
  local entry = get(store, name)
  entry.used = math.max(entry.used, now)
  put(store, entry) -- It is saved only if the request is admitted.
end

-- Backs off from a match of runs to the deepest that a whole snapshot follows, or to a gap.
local function deepest_snapshot(store, runs, match)
  for top = match, runs.num_gaps + 1, -BLOCKS_PER_READ do
    local wanted = {}
    for i = 1, math.min(top - runs.num_gaps, BLOCKS_PER_READ) do
      -- Must equal prefixgate.internal.cache.runs.snapshot_run_name.
      wanted[i] = hash_at(runs, top + 1 - i):sub(1, -5) .. '\0\0\0\0'
    end
    for i, packed in ipairs(call('HMGET', store.entries, unpack(wanted))) do
      if packed then
        use_run(store, wanted[i])
        return top + 1 - i
      end
    end
  end
  return math.min(match, runs.num_gaps)
end

-- Saves, and gives new keys a life. It extends none: only a live worker keeps its pool's keys.
local function finish(tree)
  save(tree)
  expire_new_keys(tree, math.max(key_ttl_ms, call('PTTL', tree.entries)))
end

local best, best_tree, best_match, numbers = 0, nil, -1, ''
for n = 1, num_pools do
  local tree = open_tree(n)
  -- This may be a retry, which counts once even if it picks another pool.
  if release(tree, lease) then finish(tree) end
  local match, block = deepest_resumable(tree, longest_match(tree, blocks))
  numbers = numbers .. pack('<I4I4', depth_at(blocks, match), block)
  if match > best_match then best, best_tree, best_match = n, tree, match end
end
if is_before_gap(blocks, best_match) then return false end

local store = #ARGV >= 8 and open_tree(num_pools + 1, true)
local most_stored, is_store_used = 0, false
for i = 8, #ARGV do
  local runs = { hashes = ARGV[i], num_gaps = num_run_gaps, stride = run_stride }
  local match = longest_match(store, runs)
  local needs_snapshot = ARGV[6]:byte(first_flag + i - 8) == 1
  local resumable = needs_snapshot and deepest_snapshot(store, runs, match) or match
  if is_before_gap(runs, resumable) then return false end
  if match > 0 then
    use_run(store, hash_at(runs, match))
    is_store_used = true
  end
  numbers = numbers .. pack('<I4I4', depth_at(runs, match), depth_at(runs, resumable))
  most_stored = math.max(most_stored, depth_at(runs, resumable))
end

local verdict = ''
if ARGV[7] ~= '' then
  local is_admitted
  is_admitted, verdict = decide(ARGV[7], depth_at(blocks, math.max(0, best_match)), most_stored)
  if not is_admitted then return { verdict, '' } end
end

if best_match > 0 then
  hold(best_tree, lease, hash_at(blocks, best_match), deadline)
  finish(best_tree)
end
if is_store_used then finish(store) end
return { verdict, pack('<I4', best) .. numbers }
