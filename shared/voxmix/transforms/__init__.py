"""From a scan to the network's input: the preprocessing plan, the cache, patches and augmentation."""
