"""DFlash 2: DFlash with convolutions within a block, and a selector among its best tokens."""
