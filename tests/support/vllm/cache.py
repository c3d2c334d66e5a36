"""vLLM's prefix cache, as far as its counts and events show it. The quick tests use it.

tests/e2e/vllm/test_rig.py checks it against a real server.
"""

from collections import OrderedDict

_SOURCE = {"medium": "GPU", "group_idx": 0}


class Cache:
    def __init__(self, num_blocks, block_size):
        self.block_size = block_size
        self.events = []  # not yet published
        self._free = OrderedDict.fromkeys(range(num_blocks))  # the next to be taken first
        self._hashes = {}  # by block
        self._users = [0] * num_blocks

    def hashes(self, tokens, salt):
        chain, size = [hash(salt)], self.block_size
        for end in range(size, len(tokens) + 1, size):
            chain.append(hash((chain[-1], *tokens[end - size : end])) % 2**64)
        return chain[1:]

    def reuse(self, tokens, salt, *, reports):
        """Starts a request's table."""
        by_hash = {block_hash: block for block, block_hash in reversed(self._hashes.items())}
        table = []
        for block_hash in self.hashes(tokens[:-1], salt):
            if block_hash not in by_hash:
                break
            table.append(by_hash[block_hash])
            self._free.pop(table[-1], None)
            self._users[table[-1]] += 1
        if reports:
            self._stored(tokens, salt, 0, len(table))
        return table

    def compute(self, table, tokens, salt):
        while len(table) * self.block_size < len(tokens):
            block, _ = self._free.popitem(last=False)
            self._users[block] = 1
            table.append(block)
            if block in self._hashes:
                hashes = {"block_hashes": [self._hashes.pop(block)]}
                self.events.append({"type": "BlockRemoved"} | _SOURCE | hashes)
        start, hashes = sum(block in self._hashes for block in table), self.hashes(tokens, salt)
        self._hashes.update(zip(table[start:], hashes[start:], strict=False))
        self._stored(tokens, salt, start, len(hashes))

    def free(self, table):
        for block in reversed(table):
            self._users[block] -= 1
            if not self._users[block]:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._hashes)

    def clear(self):
        self._hashes.clear()
        self.events.append({"type": "AllBlocksCleared"})

    def _stored(self, tokens, salt, start, end):
        if start < end:
            hashes, size = self.hashes(tokens, salt), self.block_size
            own = {
                "kv_cache_spec_kind": "full_attention",
                "block_hashes": hashes[start:end],
                "parent_block_hash": hashes[start - 1] if start else None,
                "token_ids": tokens[start * size : end * size],
                "extra_keys": [None if depth else [salt] for depth in range(start, end)],
            }
            self.events.append({"type": "BlockStored"} | _SOURCE | own)
