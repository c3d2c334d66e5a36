-- Finds how much of a chain each pool has, and leases the deepest block of the longest match.
-- KEYS: one tree per pool. ARGV from 3: lease id, lease deadline, the joined hashes, the cost of an
-- uncached block, then each pool's load. Loads are 0, except from a gateway of release 0.1, which
-- runs the request where the lease is and so needs it in the cheapest pool.
-- Returns the leased pool's number, and for each pool its match in blocks and the deepest block.

local HASH_BYTES = 16
local lease, deadline, hashes, block_cost = ARGV[3], ARGV[4], ARGV[5], tonumber(ARGV[6])
local length = #hashes / HASH_BYTES

local function hash_at(depth)
  return hashes:sub((depth - 1) * HASH_BYTES + 1, depth * HASH_BYTES)
end

local function longest_match(tree)
  if length == 0 or call('HEXISTS', tree.entries, hash_at(1)) == 0 then return 0 end
  local low, high = 1, length
  while low < high do
    local middle = math.ceil((low + high) / 2)
    if call('HEXISTS', tree.entries, hash_at(middle)) == 1 then low = middle else high = middle - 1 end
  end
  return low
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
for n = 1, #KEYS / KEYS_PER_TREE do
  local tree = open_tree(n)
  -- This may be a retry, which counts once even if it picks another pool.
  if release(tree, lease) then finish(tree) end
  local match = longest_match(tree)
  plans[n] = { match, match > 0 and get(tree, hash_at(match)).block or 0 }
  local cost = tonumber(ARGV[6 + n]) + block_cost * (length - match)
  if not best or cost < best.cost then best = { n = n, tree = tree, match = match, cost = cost } end
end

if best.match > 0 then
  hold(best.tree, lease, hash_at(best.match), deadline)
  finish(best.tree)
end
return { best.n, plans }
