-- Finds how much of a chain each pool can reuse, and leases the deepest block of the longest match.
-- With a claim, it first checks the request against its limits; see limits.lua.
-- KEYS: one tree per pool, the store's if there are chains of runs, and the limits' with a claim.
-- ARGV from 3: lease id, lease deadline, the joined hashes, the number of pools, the claim or '',
-- then each chain of runs.
-- Returns the verdict or ''. Unless that refuses, it also returns the leased pool's number, for each
-- pool its match in blocks and the deepest block, and for each chain of runs its match.

local HASH_BYTES = 16
local BLOCKS_PER_READ = 128
local lease, deadline, hashes, num_pools = ARGV[3], ARGV[4], ARGV[5], tonumber(ARGV[6])

local function hash_at(chain, depth)
  return chain:sub((depth - 1) * HASH_BYTES + 1, depth * HASH_BYTES)
end

local function longest_match(tree, chain)
  local low, high = 1, math.floor(#chain / HASH_BYTES)
  if high == 0 or call('HEXISTS', tree.entries, hash_at(chain, 1)) == 0 then return 0 end
  while low < high do
    local middle = math.ceil((low + high) / 2)
    local is_listed = call('HEXISTS', tree.entries, hash_at(chain, middle)) == 1
    if is_listed then low = middle else high = middle - 1 end
  end
  return low
end

-- Backs off from a match to its deepest resumable block. Returns that block's depth and id.
local function deepest_resumable(tree, match)
  local deepest = match > 0 and get(tree, hash_at(hashes, match))
  if deepest and deepest.block < UNRESUMABLE then return match, deepest.block end
  for top = match - 1, 1, -BLOCKS_PER_READ do
    local wanted = {}
    for i = 1, math.min(top, BLOCKS_PER_READ) do wanted[i] = hash_at(hashes, top + 1 - i) end
    for i, packed in ipairs(call('HMGET', tree.entries, unpack(wanted))) do
      local block = packed and struct.unpack('<I4', packed)
      if block and block < UNRESUMABLE then return top + 1 - i, block end
    end
  end
  return 0, 0
end

-- Saves, and gives new keys a life. It extends none: only a live worker keeps its pool's keys.
local function finish(tree)
  save(tree)
  local ttl_ms = math.max(key_ttl_ms, call('PTTL', tree.entries))
  for _, key in ipairs({ tree.refs, tree.leases, tree.expiry, tree.leaves }) do
    call('PEXPIRE', key, ttl_ms, 'NX')
  end
end

local best
local plans = {}
for n = 1, num_pools do
  local tree = open_tree(n)
  -- This may be a retry, which counts once even if it picks another pool.
  if release(tree, lease) then finish(tree) end
  local match, block = deepest_resumable(tree, longest_match(tree, hashes))
  plans[n] = { match, block }
  if not best or match > best.match then best = { n = n, tree = tree, match = match } end
end

local store = #ARGV >= 8 and open_tree(num_pools + 1, true)
local stored = {}
for i = 8, #ARGV do stored[i - 7] = longest_match(store, ARGV[i]) end
local most_stored = math.max(0, unpack(stored))

local verdict = ''
if ARGV[7] ~= '' then
  local is_admitted
  is_admitted, verdict = decide(ARGV[7], best and best.match or 0, most_stored)
  if not is_admitted then return { verdict } end
end

if best and best.match > 0 then
  hold(best.tree, lease, hash_at(hashes, best.match), deadline)
  finish(best.tree)
end
for i, match in ipairs(stored) do
  if match > 0 then
    local entry = get(store, hash_at(ARGV[7 + i], match))
    entry.used = math.max(entry.used, now)
    put(store, entry)
  end
end
if most_stored > 0 then finish(store) end
return { verdict, best and best.n or 0, plans, stored }
