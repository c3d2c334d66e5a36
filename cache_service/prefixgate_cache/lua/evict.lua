-- Evicts one tree's least recently used leaves.
-- ARGV from 3: how many at most, and the latest last use that may go.
-- Returns the tree's description, and each evicted hash followed by its block.

local tree = open_tree(1)
local evicted = {}

reap_leases(tree)
-- One leaf at a time, so that a parent competes as soon as it is exposed. Taking the N oldest at
-- once would trim recent chains while the rest of an old one stayed.
for _ = 1, tonumber(ARGV[3]) do
  save(tree)
  local hash = call('ZRANGE', tree.leaves, '-inf', ARGV[4], 'BYSCORE', 'LIMIT', 0, 1)[1]
  if not hash then break end
  local entry = get(tree, hash)
  if entry then
    remove_leaf(tree, entry)
    evicted[#evicted + 1] = hash .. struct.pack('<I4', entry.block)
  else
    call('ZREM', tree.leaves, hash)
  end
end
return { close_tree(tree, 0), table.concat(evicted) }
