"""Offload tiers behind a simulated worker. A test ends each of their calls by hand."""

import time
from collections import OrderedDict

from atomlike.protocol.block_store import Done, TierChanged
from tests.engine.network import GARBAGE, End


class Store(End):
    """`host` and `disk` are the tiers' sizes in blocks. Several stores may share one `folder`."""

    def __init__(self, host=1000, disk=0, folder=None, **config):
        super().__init__(None, None)
        self.config = {"host_gib": float(host > 0), **({"disk_path": "/toy"} if disk else {}), **config}
        self.limits = {name: size for name, size in {"host": host, "disk": disk}.items() if size}
        self.tiers = {"host": OrderedDict(), "disk": OrderedDict() if folder is None else folder}
        self.calls = {}  # by key, until they end
        self.loaded, self.saved = [], []  # (group, hash)
        self.weights = None

    def match(self, key, hashes):
        self.calls[key] = self._match, [(group, h) for group, each in enumerate(hashes) for h in each]

    def load(self, key, targets):
        self.calls[key] = self._load, _by_name(targets)
        for (group, _), block in _by_name(targets).items():
            self.worker.memory[group].update({(block, row): GARBAGE for row in self._rows(group)})

    def save(self, key, sources):
        self.calls[key] = self._save, _by_name(sources)

    def forget(self, hashes):
        self.end_all()
        for name in [(group, h) for group, each in enumerate(hashes) for h in each]:
            self.lose(name)
            self.post(*(TierChanged(tier, name[0], removed=[name[1]]) for tier in self.limits))

    def set_weights(self, *weights):
        assert not self.calls
        self.weights, self.tiers = weights, {tier: OrderedDict() for tier in self.tiers}

    def lose(self, name):
        for blocks in self.tiers.values():
            blocks.pop(name, None)

    def end(self, key):
        """A save reads its blocks as late as it may, and a load writes them as late."""
        function, argument = self.calls.pop(key)
        error = function(argument)
        self.post(Done(key, time.monotonic(), error))

    def end_all(self):
        for key in list(self.calls):
            self.end(key)

    def _rows(self, group):
        return range(self.worker.info.groups[group].block_tokens)

    def _match(self, names):
        for name in filter(self.tiers["host"].__contains__, reversed(names)):
            self.tiers["host"].move_to_end(name)
        for group, block_hash in names if "disk" in self.limits else ():
            change = "stored" if (group, block_hash) in self.tiers["disk"] else "removed"
            self.events.append(TierChanged("disk", group, **{change: [block_hash]}))

    def _load(self, targets):
        error = None
        for name, block in targets.items():
            group, values = name[0], self.tiers["host"].get(name) or self.tiers["disk"].get(name)
            if values:
                self.worker.memory[group].update({(block, row): value for row, value in enumerate(values)})
                self.loaded.append(name)
            else:
                self.events += [TierChanged(tier, group, removed=[name[1]]) for tier in self.limits]
                error = "a block is missing"
        return error

    def _save(self, sources):
        for name, block in sources.items():
            self.saved.append(name)
            values = [self.worker.memory[name[0]].get((block, row)) for row in self._rows(name[0])]
            for tier, limit in self.limits.items():
                self.tiers[tier][name] = values
                self.events.append(TierChanged(tier, name[0], stored=[name[1]]))
                if len(self.tiers[tier]) > limit:
                    (group, evicted), _ = self.tiers[tier].popitem(last=False)
                    self.events.append(TierChanged(tier, group, removed=[evicted]))


def _by_name(by_group):
    return {
        (group, block_hash): block
        for group, each in enumerate(by_group)
        for block_hash, block in zip(each.hashes, each.blocks, strict=True)
    }
