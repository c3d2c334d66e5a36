-- One tenant's blocks in one pool. This file is put in front of each script that uses a tree.
--
-- A block is cached only if its parent is, so the entries form a tree, and a lease on a block
-- protects all its ancestors: a block with children is never a leaf.
--
--   entries  HASH  block hash -> block, number of children, last use, parent hash
--                  'digest'   -> see add_to_digest
--   leaves   ZSET  unleased, childless block hashes, by last use
--   refs     HASH  block hash -> number of leases. Apart from entries, so it survives an inventory.
--   leases   HASH  lease id -> block hash
--   expiry   ZSET  lease ids, by deadline
--
-- A block's number is its id in the pool, plus UNRESUMABLE if no match may end at it.
--
-- A tenant's runs in the store form a tree too, with no leases; see store.lua.

local KEYS_PER_TREE = 5
local ENTRY = '<I4I4d'
local TAIL_BYTES = 28
local DIGEST_MODULUS = 2 ^ 48
local UNRESUMABLE = 2 ^ 31
local MAX_REAPED = 128

local call = redis.call
local now = tonumber(ARGV[1])
local key_ttl_ms = ARGV[2]

local function open_tree(n, is_store)
  local base = (n - 1) * KEYS_PER_TREE
  return {
    entries = KEYS[base + 1], leaves = KEYS[base + 2], refs = KEYS[base + 3],
    leases = KEYS[base + 4], expiry = KEYS[base + 5], digest_change = 0, is_store = is_store,
    known = {}, changed = {}, -- entries by hash, so that a script reads and writes each once
  }
end

local function get(tree, hash)
  if tree.known[hash] then return tree.known[hash] end
  local packed = call('HGET', tree.entries, hash)
  if not packed then return nil end
  local block, children, used, rest = struct.unpack(ENTRY, packed)
  local entry = {
    hash = hash, block = block, children = children, used = used, parent = packed:sub(rest),
  }
  if tree.is_store then
    entry.parent, entry.tail = packed:sub(rest, -TAIL_BYTES - 1), packed:sub(-TAIL_BYTES)
  end
  tree.known[hash] = entry
  return entry
end

local function put(tree, entry)
  tree.known[entry.hash], tree.changed[entry.hash] = entry, entry
end

-- Writes what was put, and keeps its place among the leaves right.
local function save(tree)
  for hash, entry in pairs(tree.changed) do
    local packed = struct.pack(ENTRY, entry.block, entry.children, entry.used) .. entry.parent
    call('HSET', tree.entries, hash, tree.is_store and packed .. entry.tail or packed)
    if entry.children == 0 and call('HEXISTS', tree.refs, hash) == 0 then
      call('ZADD', tree.leaves, entry.used, hash)
    else
      call('ZREM', tree.leaves, hash)
    end
  end
  tree.changed = {}
end

-- Must equal prefixgate.internal.cache.hashing.digest_term. Every value here is exact in a double.
-- The store's digest is its bytes.
local function add_to_digest(tree, entry, sign)
  local factor, addend = struct.unpack('<I2I6', entry.hash)
  local term = tree.is_store and entry.block or (factor + 1) * (entry.block + 1) + addend
  tree.digest_change = (tree.digest_change + sign * term) % DIGEST_MODULUS
end

local function remove_leaf(tree, entry)
  tree.known[entry.hash], tree.changed[entry.hash] = nil, nil
  call('HDEL', tree.entries, entry.hash)
  call('ZREM', tree.leaves, entry.hash)
  add_to_digest(tree, entry, -1)
  local parent = entry.parent ~= '' and get(tree, entry.parent)
  if parent then
    parent.children = parent.children - 1
    parent.used = math.max(parent.used, entry.used) -- Using a block uses its ancestors.
    put(tree, parent)
  end
end

-- Returns the hash of the least recently used leaf, unless it was used after `not_after`, and its
-- entry, unless Redis lost that. One at a time, so that a parent competes as soon as it is exposed.
-- Taking the N oldest at once would trim recent chains while the rest of an old one stayed.
local function oldest_leaf(tree, not_after)
  save(tree)
  local hash = call('ZRANGE', tree.leaves, '-inf', not_after, 'BYSCORE', 'LIMIT', 0, 1)[1]
  local entry = hash and get(tree, hash)
  if hash and not entry then call('ZREM', tree.leaves, hash) end
  return hash, entry
end

local function add_refs(tree, hash, count)
  if call('HINCRBY', tree.refs, hash, count) <= 0 then call('HDEL', tree.refs, hash) end
  local entry = get(tree, hash)
  if entry then
    entry.used = math.max(entry.used, now)
    put(tree, entry)
  end
end

-- Returns the hash that the lease held, or false.
local function release(tree, lease)
  local hash = call('HGET', tree.leases, lease)
  if hash then
    call('HDEL', tree.leases, lease)
    call('ZREM', tree.expiry, lease)
    add_refs(tree, hash, -1)
  end
  return hash
end

local function hold(tree, lease, hash, deadline)
  if call('HGET', tree.leases, lease) ~= hash then
    release(tree, lease)
    call('HSET', tree.leases, lease, hash)
    add_refs(tree, hash, 1)
  end
  call('ZADD', tree.expiry, deadline, lease)
end

local function reap_leases(tree)
  local expired = call('ZRANGE', tree.expiry, '-inf', now, 'BYSCORE', 'LIMIT', 0, MAX_REAPED)
  for _, lease in ipairs(expired) do
    release(tree, lease)
    call('ZREM', tree.expiry, lease)
  end
end

-- Ends a script that changes entries: saves the digest, keeps the keys alive, and describes the tree.
local function close_tree(tree, extra_ttl_ms)
  save(tree)
  local digest = tonumber(call('HGET', tree.entries, 'digest') or 0)
  digest = (digest + tree.digest_change) % DIGEST_MODULUS
  local count = call('HLEN', tree.entries) - call('HEXISTS', tree.entries, 'digest')
  if count == 0 then
    digest = 0
    call('DEL', tree.entries)
  elseif tree.digest_change ~= 0 then
    call('HSET', tree.entries, 'digest', digest)
  end
  local ttl_ms = math.max(key_ttl_ms + extra_ttl_ms, call('PTTL', tree.entries))
  for _, key in ipairs(KEYS) do call('PEXPIRE', key, ttl_ms) end

  local oldest = call('ZRANGE', tree.leaves, 0, 0, 'WITHSCORES')[2] or ''
  local num_leases = call('HLEN', tree.leases)
  if count > 0 and oldest == '' and num_leases == 0 then
    digest = -1 -- A tree has leaves. Redis lost a key, so make the worker resend.
  end
  return { count, digest, oldest, num_leases }
end
