"""16-bit depthwise layers on mma.sync, with rows that stream through shared memory."""
